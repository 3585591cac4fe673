"""Skips the call of a module that, in the same situation, was seen to do nothing but make placeholders."""

from __future__ import annotations

import collections
import contextlib
import random
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from torch.utils.hooks import RemovableHandle

from .....libraries import belongs_to
from ....job import SCAN
from ...cuda import marks
from ...current import PASS
from ...following import RECORD
from ...patching import around
from ..costs import COSTS, Work
from ..placeholders import PLACEHOLDERS, Shape, is_finite
from . import weights
from .situations import PLAIN_TYPES, Opaque, Surroundings, contents_of

_CALL = nn.Module.__call__
_LOOK_AGAIN_AFTER = 256  # skips of one module, since it may depend on something that no key has
_MOST_TRACES, _MOST_FAILURES = 2_000, 3
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _Blank(NamedTuple):
    """A placeholder that a call returns."""

    shape: Shape
    marks: marks.Marks
    requires_grad: bool


class _Trace(NamedTuple):
    """What one call did."""

    leaves: list[Any]
    structure: TreeSpec
    work: Work
    data: list[int]
    """Which of its input tensors met a weight while they had values."""


class _Known:
    """What is known of one module."""

    def __init__(self, module: nn.Module) -> None:
        self.surroundings = Surroundings(module)
        self.traces: dict[Hashable, _Trace] = {}
        self.skips = self.failures = 0
        self.is_without_draws = not self.surroundings.weights and belongs_to(type(module), "torch")


class _Skipped(torch.autograd.Function):
    """The node of a skipped call. It ties the results to the inputs and to one of the weights."""

    @staticmethod
    def forward(_: Any, shapes: list[Shape], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(shape.allocate() for shape in shapes)

    @staticmethod
    def backward(_: Any, *grads: Any) -> None:
        raise NotImplementedError("the scan has skipped this module")  # so it begins again, and skips none


class Repeats:
    """Takes the place of `Module.__call__` while a scan records nothing."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()
        self._containing: dict[int, weakref.WeakSet[nn.Module]] = collections.defaultdict(weakref.WeakSet)
        """By the id of a module, those in `_known` that it is a member of."""
        self._restless: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """Modules that have failed too often to be traced again."""
        self._hooks_seen = RemovableHandle.next_id
        self._is_ruled_out = self._is_looking_again = False

    def install(self) -> None:
        around(nn.Module, "__setattr__", self._set_attribute)

    def switch(self, on: bool) -> None:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(module, args, kwargs)

        is_allowed = PASS.method == SCAN and PASS.job.skips_modules and not self._is_ruled_out
        nn.Module.__call__ = call if on and is_allowed else _CALL  # type: ignore[method-assign]

    def rule_out(self) -> None:
        """Skips nothing more, since the code needs the whole graph."""
        self._is_ruled_out = True
        self.switch(on=False)

    def _set_attribute(self, set_attribute: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
        if name != "training":
            PASS.effects += 1
            for outer in self._containing.pop(id(module), ()):
                self._known.pop(outer, None)
        set_attribute(module, name, value)

    def _call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if RECORD.is_on or module in self._restless or _is_hooked(module):
            PASS.effects += 1
            return _CALL(module, *args, **kwargs)
        known, inputs = self._known_of(module), list[Tensor]()
        with torch._C.DisableTorchFunction():
            situation = _situation(module, known, args, kwargs, inputs)
            trace = None if self._is_looking_again else known.traces.get(situation)
            if trace and all(is_finite(inputs[at]) for at in trace.data):
                known.skips += 1
                if known.skips % _LOOK_AGAIN_AFTER:
                    return _skip(known, trace, inputs)
        with self._looking_again() if trace else contextlib.nullcontext():
            return self._run_traced(module, known, situation, args, kwargs)

    def _known_of(self, module: nn.Module) -> _Known:
        if self._hooks_seen != RemovableHandle.next_id:
            self._hooks_seen = RemovableHandle.next_id
            self._known.clear()
            self._containing.clear()
        if not (known := self._known.get(module)):
            self._known[module] = known = _Known(module)
            for member in module.modules():
                self._containing[id(member)].add(module)
        return known

    @contextlib.contextmanager
    def _looking_again(self) -> Iterator[None]:
        self._is_looking_again = True
        try:
            yield
        finally:
            self._is_looking_again = False

    def _run_traced(self, module: nn.Module, known: _Known, situation: Hashable, args: Any, kwargs: Any) -> Any:
        effects, contents, work = PASS.effects, contents_of(module), COSTS.so_far()
        is_trusted = known.is_without_draws and not self._is_looking_again
        draws = None if is_trusted else _state_of_draws()
        with PLACEHOLDERS.noting_data() as data:
            result = _CALL(module, *args, **kwargs)
        if type(module) in _BATCH_NORMS and module.momentum is not None:  # then nothing reads its count of batches
            PASS.effects = effects
        with torch._C.DisableTorchFunction():
            inputs = list[Tensor]()
            is_unchanged = (
                _situation(module, known, args, kwargs, inputs) == situation and contents_of(module) == contents
            )
            known.is_without_draws = draws is None or draws == _state_of_draws()
            PASS.effects += not (is_unchanged and known.is_without_draws)
            is_idle = PASS.effects == effects and situation is not None
            trace = _trace_of(result, COSTS.since(work), data, inputs) if is_idle else None
        if trace and len(known.traces) < _MOST_TRACES:
            known.traces[situation] = trace
        elif PASS.effects != effects:
            known.traces.clear()
            known.failures += 1
            if known.failures >= _MOST_FAILURES:
                self._restless.add(module)
        return result


def _is_hooked(module: nn.Module) -> bool:
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    everyones = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
    return any(own) or any(everyones) or torch._C._are_functorch_transforms_active()


def _situation(module: nn.Module, known: _Known, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Hashable:
    try:
        return known.surroundings.situation(module.training, args, kwargs, inputs)
    except Opaque:
        return None


def _state_of_draws() -> Hashable:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), words[0], position  # type: ignore[index]


def _trace_of(result: Any, work: Work, data: list[Tensor], inputs: list[Tensor]) -> _Trace | None:
    """The trace of a call, unless it returned values, or made some that met a weight and so may have had a NaN."""
    leaves, structure = tree_flatten(result)
    homes = [id(marks.home(one)) for one in inputs]
    if not (all(map(_can_be_made_again, leaves)) and all(id(marks.home(one)) in homes for one in data)):
        return None
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        return None
    blanks = [_blank(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return _Trace(blanks, structure, work, sorted({homes.index(id(marks.home(one))) for one in data}))


def _can_be_made_again(leaf: Any) -> bool:
    if type(leaf) is Tensor:
        return leaf.layout is torch.strided and not (leaf.is_nested or marks.is_real(leaf) or marks.is_weight(leaf))
    return type(leaf) in PLAIN_TYPES


def _blank(tensor: Tensor) -> _Blank:
    own = marks.of(tensor)
    return _Blank(Shape.of(tensor), marks.Marks(own.gpu, own.unknown), tensor.requires_grad)


def _skip(known: _Known, trace: _Trace, inputs: list[Tensor]) -> Any:
    PASS.skipped_modules = True
    COSTS.add_work(trace.work)
    PLACEHOLDERS.note_data([inputs[at] for at in trace.data])
    tied = [leaf for leaf in trace.leaves if type(leaf) is _Blank and leaf.requires_grad]
    with torch._C._DisableTorchDispatch():
        if tied and known.skips == 1:
            weights.owe_grads(known.surroundings.weights, tied[0].marks)
        weight = known.surroundings.trainable_weight() if tied else None
        with_grads = iter(_Skipped.apply([one.shape for one in tied], weight, *inputs) if tied else ())
        leaves = list(trace.leaves)
        for at, leaf in enumerate(leaves):
            if type(leaf) is _Blank:
                leaves[at] = next(with_grads) if leaf.requires_grad else leaf.shape.allocate()
                marks.put(leaves[at], leaf.marks)
    return tree_unflatten(leaves, trace.structure)


REPEATS = Repeats()
