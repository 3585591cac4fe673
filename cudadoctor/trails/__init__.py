"""Follows a number back through source code, from a stack that was noted when it was used. It runs none of it."""

from .codebase import Code, Codebase
from .following import Link, Way, link_to
from .layers import OPENING, Birth, births
from .matches import calls_of, lines_that_set
from .stacks import Spot, Stack, first_outside_torch, stack_at
from .starts import argument_trail, constant_trail, line_at, returned_trail, size_trail

__all__ = [
    "OPENING",
    "Birth",
    "Code",
    "Codebase",
    "Link",
    "Spot",
    "Stack",
    "Way",
    "argument_trail",
    "births",
    "calls_of",
    "constant_trail",
    "first_outside_torch",
    "line_at",
    "lines_that_set",
    "link_to",
    "returned_trail",
    "size_trail",
    "stack_at",
]
