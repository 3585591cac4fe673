"""The recipe for a NumPy array: its layout, over a span of bytes that its views share."""

from __future__ import annotations

import mmap
import sys
from typing import TYPE_CHECKING, Any

from . import revive
from .buffers import address_of
from .substitutes import TooLarge

if TYPE_CHECKING:
    from .pure import Reader


def array(item: Any, reader: Reader) -> Any:
    np, torch = sys.modules["numpy"], sys.modules.get("torch")
    root = item
    while type(root.base) in (np.ndarray, np.memmap):
        root = root.base
    is_tensors = torch is not None and issubclass(type(root.base), torch.Tensor)
    owner = torch._C.TensorBase.untyped_storage(root.base) if torch and is_tensors else root
    is_scattered = owner is root and not (root.flags.c_contiguous or root.flags.f_contiguous)
    if item.dtype.hasobject or item.dtype.kind == "T" or is_scattered or not item.nbytes:
        if item.size > reader.most_items:
            raise TooLarge
        return np.asarray(item).__reduce_ex__(4)
    layout = item.dtype, item.shape, item.strides, address_of(item)[0] - address_of(owner)[0]
    if type(root) is np.memmap and type(root.base) is mmap.mmap and root.filename and root.mode != "c":
        return revive.mapped_array, (str(root.filename), root.mode, root.offset, root.nbytes, *layout)
    return revive.array, (reader.span_of(owner), *layout, item.flags.writeable)
