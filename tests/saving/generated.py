"""Generated notebooks. What a save calls whole must equal a run that never failed, shared references included."""

import collections
import random
import types

import numpy as np
import torch

from cudadoctor.moment.copies.budget import Limits
from cudadoctor.objects.records import Status

from ..in_process import IMPORTS, Notebook

PRELUDE = """
class Box:
    def __init__(self, content): self.content = content
class Slotted:
    __slots__ = ("content", "unset")
    def __init__(self, content): self.content = content
class Careless(Box):
    def __getstate__(self):
        self.handle = None
        return self.__dict__
Pair = collections.namedtuple("Pair", "content other")
def closing_over(content):
    return lambda: content
def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(1, 30, device=device)).sum().backward(); optimizer.step(); optimizer.zero_grad()
def change(item, mark, depth=3):
    if isinstance(item, nn.Module): train(item)
    elif isinstance(item, torch.Tensor): item.data += mark  # which `_version` misses
    elif isinstance(item, np.ndarray): item += mark
    elif isinstance(item, random.Random): item.random()
    elif isinstance(item, io.BytesIO): item.write(b"x")
    elif isinstance(item, (list, collections.deque)):
        item.append([mark])
        if depth: change(item[0], mark, depth - 1)
    elif isinstance(item, dict):
        item[mark] = {}
        if depth: change(next(iter(item.values())), mark, depth - 1)
    elif isinstance(item, set): item.add(mark)
    elif hasattr(item, "content") and depth:
        change(item.content, mark, depth - 1)
        if mark % 2 and not isinstance(item, tuple): item.content = [mark]
"""
LEAVES = [
    "{n}", "'text' * {n}", "[{n}]", "{{1, {n}}}", "np.arange({n})", "torch.arange({n})", "random.Random({n})",
    "torch.full(({n},), 2.0, device=device)", "torch.arange(50 * {n}, device=device)", "nn.Linear(30, {n}).to(device)",
    "io.BytesIO(b'a')", "[[i] for i in range(9000)]", "list(range(300_000))", "(i for i in range(3))",
]  # fmt: skip
HOLDERS = [
    "{a}", "[{a}, {b}]", "({a}, [{b}])", "dict(a={a}, b={b})", "collections.deque([{a}], 9)", "Box({a})",
    "Slotted({a})", "Careless({a})", "Pair({a}, {b})", "collections.defaultdict(list, a={a})",
    "collections.OrderedDict(a={a})", "{{Box({n}): {a}}}", "closing_over({a})",
    "{a}[1:] if isinstance({a}, (torch.Tensor, np.ndarray)) else 0",
]  # fmt: skip


def cells(seed):
    pick, names = random.Random(seed), []

    def statement():
        parts = {"n": pick.randrange(2, 2000), "a": pick.choice(names or "0"), "b": pick.choice(names or "0")}
        action = pick.choice(["leaf", "holder", "holder", "change", "change", "drop"]) if len(names) > 2 else "leaf"
        if action == "change":
            return "change({a}, {n})".format(**parts)
        if action == "drop":
            names.remove(parts["a"])
            return pick.choice(["del {a}", "{a} = None"]).format(**parts)
        name = f"v{pick.randrange(12)}"
        names.extend({name} - set(names))
        return f"{name} = " + pick.choice(LEAVES if action == "leaf" else HOLDERS).format(**parts)

    return ["\n".join(statement() for _ in range(pick.randrange(2, 7))) for _ in range(7)]


def compare(one, other, pairs):
    """Equal values, and the same sharing among the objects that can change."""
    assert type(one).__name__ == type(other).__name__
    if isinstance(one, (int, float, str, type(None))):
        assert one == other
        return
    if not isinstance(one, tuple) and id(one) in pairs:
        assert pairs[id(one)][1] is other
        return
    pairs[id(one)] = one, other
    if isinstance(one, torch.Tensor):
        assert one.device == other.device and torch.equal(one, other)
    elif isinstance(one, np.ndarray):
        assert np.array_equal(one, other)
    elif isinstance(one, torch.nn.Module):
        compare([one.weight, one.bias], [other.weight, other.bias], pairs)
    elif isinstance(one, random.Random):
        assert one.getstate() == other.getstate()
    elif hasattr(one, "getvalue"):
        assert (one.getvalue(), one.tell()) == (other.getvalue(), other.tell())
    elif isinstance(one, types.FunctionType):
        compare(one(), other(), pairs)
    elif isinstance(one, set):
        assert one == other
    elif isinstance(one, (list, tuple, dict, collections.deque)):
        items = [[*some.keys(), *some.values()] if isinstance(some, dict) else some for some in (one, other)]
        for pair in zip(*items, strict=True):
            compare(*pair, pairs)
    else:
        compare(one.content, other.content, pairs)


def check(seed, folder, device):
    """Returns how many variables had each status."""
    *healthy, failing = cells(seed)
    start = IMPORTS, f"device = {device!r}; torch.manual_seed(0)", PRELUDE
    never_failed = {"__name__": "__main__"}
    for cell in (*start, *healthy):
        exec(cell, never_failed)
    notebook = Notebook(folder, *start, *healthy, limits=Limits(300_000) if seed % 3 == 0 else None)
    records = notebook.fail(failing)
    after, pairs = notebook.restored(), {}

    names = sorted(name for name in never_failed if name[0] == "v")
    assert names == sorted(name for name in records if name[0] == "v")
    for name in names:
        record, outcome = records[name], after.outcomes[name]
        assert outcome.restored == record.comes_back == (name in after.program.namespace), (name, record, outcome)
        assert bool(outcome.note) == (record.status is not Status.WHOLE), (name, record, outcome)
        if record.status is Status.WHOLE:
            compare(never_failed[name], after[name], pairs)
    notebook.checkpoints.forget()
    return collections.Counter(records[name].status.name for name in names)
