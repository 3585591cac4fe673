"""The plans that are learned from a few steps, on real ops in this process."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cudadoctor.replay.worker.loaders import Batch, Ticket
from cudadoctor.replay.worker.operators import operator
from cudadoctor.replay.worker.surveying.learning import TAPE, Checked, Plans, Unfollowable, lesson_of
from cudadoctor.rules import Requirement

pytestmark = pytest.mark.versions


class Taping(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        TAPE.note(operator(op), args, kwargs or {}, result)
        return result


def learned(step, lengths, high=lambda ids: 9):
    plans = Plans()
    for length in lengths:
        fields, start = {(0,): torch.ones(4, length).long()}, TAPE.position
        with Taping():
            tensor = step(fields[0,])
        checked = Checked(tensor, Requirement("index", 0, high(fields[0,])), "route", None, False, TAPE.position)
        batch = Batch(1, None, [], fields, {}, (), 0, ticket=Ticket(None))
        plans.learn(lesson_of(batch, start, [checked]), fields, None)
        TAPE.keep_from(None)
    return plans


def rejected(plans, ids):
    rejections = plans.judge({(0,): ids})
    return rejections and [one.tensor.max().item() for one in rejections]


def shifted(ids):
    result = torch.zeros(ids.shape, dtype=torch.int64)
    result[:, 1:] = ids[:, :-1]
    return result


STEPS = [
    lambda ids: ids.view(ids.shape[0] * ids.shape[1]),
    lambda ids: ids[:, : ids.shape[1] - 1].reshape(4 * (ids.shape[1] - 1)),
    lambda ids: ids.data.detach().T.contiguous() * 2,
    lambda ids: ids.add_(1)[:, 0],
    lambda ids: ids.masked_fill(ids == 30, 0),
    lambda ids: ids + torch.arange(ids.shape[1]) // 4,
    shifted,
]


@pytest.mark.parametrize("step", STEPS)
def test_a_plan_agrees_with_its_step_on_new_lengths_and_changes_nothing(step):
    plans = learned(step, [12, 5, 7])
    torch.manual_seed(0)
    for length in list(range(3, 13)) * 5:
        ids = torch.randint(0, 4, (4, length))
        ids[1, torch.randint(length, ())] = torch.randint(4, (), dtype=torch.int64) * 10
        before, largest = ids.clone(), step(ids.clone()).max().item()
        assert rejected(plans, ids) == [largest] * (largest > 9) and torch.equal(ids, before)


def test_a_range_may_be_a_size_of_the_batch():
    plans = learned(lambda ids: ids[:, 0], [12, 5, 7], high=lambda ids: ids.shape[1] - 1)
    assert [rejected(plans, torch.full((4, length), 8)) for length in (8, 9)] == [[8], []]


@pytest.mark.parametrize(("lengths", "new"), [([6, 6], 6), ([6, 6, 6], 5), ([12, 5, 7], 13)])
def test_too_few_steps_an_unclear_size_or_a_larger_batch_needs_a_real_step(lengths, new):
    assert rejected(learned(STEPS[0], lengths), torch.ones(4, new).long()) is None


def test_a_number_that_changes_by_itself_ends_the_learning():
    offsets = iter(range(9))
    assert learned(lambda ids: ids + next(offsets), [6, 6, 6]).failure


def test_values_from_python_cannot_be_followed():
    with pytest.raises(Unfollowable):
        learned(lambda ids: torch.tensor(ids.tolist()), [6])
    TAPE.keep_from(None)
