"""Runs an op on the CPU where the CPU's kernel is fussier than CUDA's, or far slower."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .autocast import HALVES

Kernel = Callable[..., Any]


def run_widened(op: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    """In float32, rounded once at the end, as a GPU accumulates."""
    args, kwargs = tree_map_only(Tensor, lambda one: one.float() if one.dtype in HALVES else one, (args, kwargs))
    result = op(*args, **kwargs)
    return tree_map_only(Tensor, lambda one: one.to(dtype) if one.dtype is torch.float32 else one, result)


def _product(op: Any, *args: Any, **kwargs: Any) -> Any:
    dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
    if len(dtypes) == 1 and (dtype := dtypes.pop()) in HALVES and not op._schema.is_mutable:
        return run_widened(op, args, kwargs, dtype)
    return op(*args, **kwargs)


def _embedding_bag(op: Any, weight: Tensor, indices: Tensor, offsets: Tensor, *args: Any, **kwargs: Any) -> Any:
    if offsets.dim() == 1 and len(offsets) and offsets[0]:  # CUDA takes the first as 0
        offsets = torch.cat([offsets[:1] * 0, offsets[1:]])
    return op(weight, indices, offsets, *args, **kwargs)


def _wrapping_index(op: Any, target: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.are_deterministic_algorithms_enabled() and target.dim():  # CUDA then accepts negatives
        index = index.where(index >= 0, index + target.size(dim))
    return op(target, dim, index, *args, **kwargs)


SPECIAL: dict[str, Kernel] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"), _product),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag),
    **dict.fromkeys(("index_add", "index_add_", "index_copy", "index_copy_"), _wrapping_index),
}
