"""When the training goes in, and when the wait ends."""

import re

import pytest

from ..conftest import IMPORTS
from ..kernels import LOAD
from ..programs import EVERY_STEP
from .conftest import BAD, FIXED, KILL, MODEL, OPTIMIZER, RESUME, TOOLS, TRAIN

pytestmark = pytest.mark.gpu
RUN_ALL = [IMPORTS, TOOLS, FIXED, MODEL, OPTIMIZER]
WENT_ON = "[steps(optimizer), same(model, by_hand(5, 8))]"


@pytest.mark.versions
@pytest.mark.parametrize(
    "order",
    [
        [RESUME, *RUN_ALL],
        [*RUN_ALL, RESUME],
        [IMPORTS, FIXED, RESUME],
        [IMPORTS, TOOLS, MODEL, RESUME, FIXED, OPTIMIZER],
    ],
    ids=["resume first", "resume last", "only the fix", "in between"],
)
def test_every_order_ends_the_same(story, order):
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    story.run(*order)
    assert "went into `model` (from step 5), `optimizer`." in story.run(TRAIN)
    assert story[WENT_ON] == [13, True]


def test_one_list_goes_from_the_card_to_the_training(story):
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    said = story.run(RESUME)
    numbers = [re.findall(r"(?m)^  (\d)\. ", text) for text in (story.card, story.greeting, said)]
    assert numbers == [["1", "2", "3", "4"], ["3", "4"], ["4"]]
    assert set(re.findall(r"%cudadoctor (\w+)", story.card + story.greeting)) == {"resume"}
    assert "`at = 5`" in said and "--drop" in said and "(it was cell 9)" in said


@pytest.mark.long
def test_earlier_cells_see_what_they_first_saw(story):
    split = "split = torch.randperm(50).tolist()"
    earlier = [MODEL, "teacher = copy.deepcopy(model)", OPTIMIZER, "train(model, optimizer, range(3))"]
    story.fail(IMPORTS, split, BAD, *earlier, TRAIN)
    story.run(IMPORTS, RESUME, "first_split = split", split, FIXED)
    assert "--here" in story.run(*earlier)
    assert story["[split == first_split, same(teacher, make()), steps(optimizer)]"] == [True, True, 3]
    story.run(TRAIN)
    assert story["[same(teacher, make()), same(model, by_hand(3, 5, 8))]"] == [True, True]


@pytest.mark.long
def test_random_numbers_go_on_from_the_checkpoint(story):
    model = "model = make(); model.insert(1, nn.Dropout())"
    story.fail(BAD, model, OPTIMIZER, TRAIN)
    story.run(RESUME, FIXED, model, OPTIMIZER, "torch.rand(3).cuda().bernoulli()", TRAIN, "resumed = model")
    story.run(model, OPTIMIZER, "train(model, optimizer, [*range(5), *range(8)])")
    assert story["same(model, resumed)"]


def test_it_can_stay_in_the_first_cell(story):
    assert story.run(RESUME) == "cudadoctor: There is nothing to resume."
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    story.run(RESUME, *RUN_ALL)
    story.restart()  # before any step, so the save is not used up
    story.run(RESUME, *RUN_ALL, TRAIN)
    assert story["steps(optimizer)"] == 13
    story.run(MODEL, OPTIMIZER, TRAIN)
    assert story["steps(optimizer)"] == 8
    story.restart()
    assert not story.greeting and "is used up" in story.run(RESUME) and story["'model' in globals()"] is False
    story.run(f"{RESUME} 1", FIXED, TRAIN)
    assert story[WENT_ON] == [13, True]


@pytest.mark.long
def test_one_cell_can_have_it_all(story):
    def whole(data):
        return "\n".join([LOAD, EVERY_STEP, RESUME, IMPORTS, TOOLS, data, MODEL, "model(x.cuda())", OPTIMIZER, TRAIN])

    story.fail(whole(BAD))
    story.run(whole(FIXED))
    assert story[WENT_ON] == [13, True]


@pytest.mark.long
def test_without_a_checkpoint_the_state_goes_in_as_the_cell_starts(story):
    evaluation = "with torch.no_grad(): loss = F.cross_entropy(model(x[5].cuda()), y[5].cuda()).item()"
    story.fail(BAD, MODEL, OPTIMIZER, "train(model, optimizer, range(4))", evaluation)
    story.run(RESUME, FIXED, MODEL, OPTIMIZER)
    assert story["same(model, make())"]
    story.run(evaluation)
    assert story["[steps(optimizer), same(model, by_hand(4))]"] == [4, True] and "is used up" in story.run(RESUME)


@pytest.mark.parametrize("data", [BAD, FIXED + "; y[0, 0] = 3"], ids=["after more steps", "before any step"])
@pytest.mark.long
def test_a_second_failure_keeps_the_training(story, data):
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    story.fail(EVERY_STEP if data == BAD else "pass", RESUME, data, MODEL, OPTIMIZER, TRAIN)
    story.run(RESUME, FIXED, MODEL, OPTIMIZER, TRAIN)
    assert story[f"same(model, by_hand(5, {5 * (data == BAD)}, 8))"]


@pytest.mark.long
def test_a_cell_is_known_by_its_id_and_not_taken_for_its_twin(story):
    story.fail(FIXED, MODEL, OPTIMIZER, ("warm-up", TRAIN), BAD, ("main", TRAIN))
    story.run(RESUME, FIXED, MODEL, OPTIMIZER, ("warm-up", TRAIN))
    assert story["steps(optimizer)"] == 8
    story.run(("main", "train(model, optimizer, range(2))"))
    assert story["same(model, by_hand(8, 5, 2))"]


@pytest.mark.long
def test_here_marks_another_cell_as_the_failed_one(story):
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    story.run(RESUME, FIXED, MODEL, OPTIMIZER)
    assert "has no code" in story.kernel.run(f"{RESUME} --here").error
    story.run(f"{RESUME} --here\ntrain(model, optimizer, [0, 1])")
    assert story["same(model, by_hand(5, 2))"]


@pytest.mark.long
def test_waiting_training_can_be_dropped(story):
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    assert "Waiting to go in" in story.run(RESUME, "%cudadoctor")
    story.run(f"{RESUME} --drop", FIXED, MODEL, OPTIMIZER, TRAIN)
    assert story["same(model, by_hand(8))"] and "No training is waiting" in story.run(f"{RESUME} --drop")


@pytest.mark.long
def test_nothing_goes_in_from_a_file_that_has_gone(story):
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    story.run(RESUME, FIXED, MODEL, OPTIMIZER, "%cudadoctor delete")
    assert "None of the saved training went in" in story.run(TRAIN) and story["same(model, by_hand(8))"]


@pytest.mark.long
def test_waiting_training_holds_no_gpu_memory(story):
    large = "model = make(); model.register_buffer('large', torch.zeros(5_000_000).cuda())"
    story.fail(BAD, large, OPTIMIZER, TRAIN)
    story.run(IMPORTS, TOOLS, FIXED, large, OPTIMIZER, "before = torch.cuda.memory_allocated()", RESUME)
    assert story["torch.cuda.memory_allocated() - before"] < 1e6


@pytest.mark.long
def test_a_value_from_after_the_failure_wins_but_a_model_does_not(story):
    loss = "criterion = nn.CrossEntropyLoss({})"
    later = ["y = y % 3", "device = 'cpu'", loss.format("ignore_index=3"), "model = nn.Linear(1, 1)"]
    cell = f"scores = [1]\nscores.append(2)\n{TRAIN}"
    data = "dataset = TensorDataset(x, y); device = 'cuda'"
    story.fail(BAD, data, MODEL, OPTIMIZER, loss.format(""), cell, then=[*later, cell.replace("2", "3")])
    said = story.run(RESUME)
    assert "You gave `criterion`, `device`, `y` a new value" in said and "creates `dataset` again" in said
    assert story["[y.max().item(), device, criterion.ignore_index, scores]"] == [2, "cpu", 3, [1, 2]]
    assert story["same(model, by_hand(5))"]


@pytest.mark.long
def test_data_that_is_derived_from_the_fix_is_named(story):
    story.fail("rows = [1, 9]", "table = {'rows': rows}", KILL)
    assert "The old `rows` is still inside `table`" in story.run("rows = [1, 2]", RESUME)


@pytest.mark.long
def test_it_needs_a_restart(story):
    story.fail(KILL, restart=False)
    assert "Restart the kernel first" in story.kernel.run(RESUME).error


def test_no_hook_is_left_behind(story):
    hooks = "len(nn.modules.module._global_forward_pre_hooks)"
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    story.run(EVERY_STEP, RESUME, FIXED, MODEL, OPTIMIZER, "train(model, optimizer, [0])")
    assert story[hooks] == 0


@pytest.mark.long
@pytest.mark.simulated
def test_a_model_that_fills_half_of_the_card(new_kernel):
    large = f"{MODEL}; model.register_buffer('large', torch.zeros(30_000_000).cuda())"
    kernel = new_kernel(EVERY_STEP, TOOLS, BAD, large, OPTIMIZER, GPUSIM_MEMORY_MB="200")
    assert re.search(r"3\. Run .* all your cells above.*\n  4\. .*%cudadoctor resume", kernel.run(TRAIN).text)
    kernel.restart()
    assert "no room" not in kernel.must(LOAD, IMPORTS, TOOLS, FIXED, large, OPTIMIZER, RESUME).text
    kernel.must(TRAIN, "del model.large")
    assert kernel.value(WENT_ON) == [13, True]
