"""What an op does with its inputs' values, which decides how it is walked back."""

from __future__ import annotations

import enum
import functools
import re
from typing import Any

import torch

from ..operators import Operator

_COPIES = re.compile(r"clone|to_copy|copy|lift_fresh_copy")
_FILLS = re.compile(r"(new_)?(full|zeros|ones)(_like)?|zero|fill|scalar_tensor")
_ARRANGES = re.compile(
    r"cat|stack|repeat|flip|roll|tril|triu|im2col|pixel_(un)?shuffle|(slice|select)_scatter|constant_pad_nd"
    r"|(reflection|replication)_pad\dd|upsample_nearest(_exact)?\dd"
)
_CHOOSES = re.compile(
    r"(unsafe_)?index|index_(select|copy|fill|put|put_impl)|gather|take|put|scatter|embedding|where"
    r"|masked_(select|fill|scatter)"
)


class Kind(enum.Enum):
    """A family of ops."""

    COPY = enum.auto()
    """Each element keeps its place, and may change its type."""
    ARRANGE = enum.auto()
    """Elements move, in a way that does not depend on any values."""
    CHOOSE = enum.auto()
    """Elements move as an index or a mask says."""
    ELEMENTWISE = enum.auto()
    FILL = enum.auto()
    FROM_PYTHON = enum.auto()
    BY_THE_MODEL = enum.auto()
    OTHER = enum.auto()

    @property
    def reads_its_arguments(self) -> bool:
        return self in (Kind.COPY, Kind.ARRANGE, Kind.CHOOSE, Kind.ELEMENTWISE)


def kind_of(info: Operator, arguments: dict[str, Any]) -> Kind:
    kind = _kind_of(info)
    if arguments.get("accumulate") or arguments.get("reduce") or "out" in arguments:
        return Kind.OTHER
    return Kind.COPY if kind is Kind.FILL and isinstance(arguments.get("value"), torch.Tensor) else kind


def filling_of(info: Operator, arguments: dict[str, Any]) -> float:
    given = (arguments[name] for name in ("fill_value", "value", "s") if name in arguments)
    return next(given, 1 if "ones" in info.name else 0)


@functools.cache
def _kind_of(info: Operator) -> Kind:
    name = info.name.strip("_")
    for pattern, kind in (
        (_COPIES, Kind.COPY),
        (_FILLS, Kind.FILL),
        (_ARRANGES, Kind.ARRANGE),
        (_CHOOSES, Kind.CHOOSE),
    ):
        if pattern.fullmatch(name) and info.op.namespace == "aten":
            return kind
    is_elementwise = torch.Tag.pointwise in info.op.tags or name == "floor_divide"
    return Kind.ELEMENTWISE if is_elementwise and info.returns == 1 and not info.is_random else Kind.OTHER
