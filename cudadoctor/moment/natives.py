"""What a checkpoint may assume of an object whose state only its own code can read."""

from __future__ import annotations

import contextlib
import gc
from typing import Any

from ..libraries import belongs_to, class_field
from ..objects.kinds import ATOMS, Form, Kind
from .graph import Kept

_MOST_REFERENTS = 64
_READ_LATE = (
    "holds a `{}`, which cannot be copied before a cell. If the failed cell changed it, those changes are included"
)
# The native objects of these packages hold nothing but host memory. Those of the first set also never change, but
# for a tokenizer.
_IMMUTABLE = {"pyarrow", "polars", "tokenizers", "sentencepiece", "tiktoken", "regex", "_regex", "zoneinfo", "operator"}
_HOST_ONLY = {"builtins", "PIL", "numpy", "pandas", "scipy", "sklearn"}


def inside(item: Any, kind: Kind) -> list[Any]:
    """What it refers to, which a cell can reach through it. A module's globals are not its data."""
    if kind.form is Form.BOUNDARY and "threading.Thread" not in kind.lineage:
        return []
    return [
        one for one in gc.get_referents(item)[:_MOST_REFERENTS] if type(one) is not dict or "__builtins__" not in one
    ]


def kept(item: Any, kind: Kind, variable: str) -> Kept:
    is_resource = kind.form is Form.BOUNDARY or "close" in kind.methods
    is_code = "__call__" in kind.methods and not is_resource
    never_changes = kind.form is Form.BOUNDARY or is_code or belongs_to(kind.cls, *_IMMUTABLE)
    is_leaf = all(type(one) in ATOMS or one is kind.cls for one in inside(item, kind))
    # Code may be bound to anything, so it is held only where there is no other way to find it again.
    is_host_only = (
        belongs_to(kind.cls, *_IMMUTABLE)
        or (is_code and not kind.takes_weak_references)
        or (is_leaf and belongs_to(kind.cls, *_HOST_ONLY))
    )
    doubt = None if never_changes else _READ_LATE.format(class_field(kind.cls, "__name__"))
    result = Kept.of(item, kind, variable, doubt)
    result.may_hold = is_host_only and not is_resource and not belongs_to(kind.cls, "torch")
    if "tokenizers.Tokenizer" in kind.lineage:
        result.doubt = _READ_LATE.format("Tokenizer")
        with contextlib.suppress(Exception):  # another thread is using it
            result.fingerprint = _added_tokens, _added_tokens(item)
    return result


def _added_tokens(tokenizer: Any) -> int:
    """A tokenizer's fingerprint. Its wrapper sets padding and truncation anew for each call, so those do not matter."""
    return len(tokenizer.get_added_tokens_decoder())
