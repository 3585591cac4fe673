"""Decides, once a walk is over, which host memory is copied, which is held, and which is let go."""

from __future__ import annotations

import weakref

from ..objects.buffers import Buffer, is_intact, is_storage
from ..objects.table import kind_of
from .copies.blocks import Block, Lack, copy_of, fingerprint
from .graph import TOO_LARGE, Fingerprint, Kept
from .reach import EVERYTHING, Reach
from .walk import Walk

# Together these take about 25 ms.
_MOST_COPIED, _MOST_FINGERPRINTED = 64 << 20, 160 << 20


def borrow(walk: Walk) -> None:
    """Refers to host memory without copying it, for a state that is written at once."""
    for owner, numbers in _blocks(walk):
        block = Block("cpu", walk.graph.spans[numbers[0]].size, owner=owner)
        for number in numbers:
            walk.graph.spans[number].block = block


def secure(walk: Walk, cell: Reach, budget: int) -> None:
    """Copies or holds host memory for a state that must outlast a cell, without keeping alive what that cell frees."""
    spans, copied = walk.graph.spans, 0
    for owner, numbers in sorted(_blocks(walk), key=lambda block: spans[block[1][0]].size):
        first, block, kept = spans[numbers[0]], None, None
        copied += first.size
        if not is_intact(owner):
            block = Block("cpu", first.size, missing=Lack.UNREADABLE)
        elif copied <= min(_MOST_COPIED, budget):
            block, budget = Block("cpu", first.size, data=copy_of(owner)), budget - first.size
        else:
            walk.kept.append(kept := Kept.of(owner, kind_of(type(owner)), first.variable, TOO_LARGE, first.size))
            # NumPy refuses to resize an array that anything else refers to.
            kept.weak = weakref.ref(owner) if is_storage(owner) or first.variable not in cell.resized else None
            if copied <= _MOST_FINGERPRINTED:
                kept.fingerprint = Fingerprint(fingerprint, fingerprint(owner))
        for number in numbers:
            spans[number].block, spans[number].kept = block, kept

    dropped = cell.dropped | cell.resized | walk.dropped
    for kept in sorted(walk.kept, key=lambda kept: kept.size):
        kept.has_waited = True
        if kept.may_hold and kept.size <= max(budget, 0) and dropped.isdisjoint([kept.variable, EVERYTHING]):
            budget -= kept.size
        else:
            kept.strong = None


def _blocks(walk: Walk) -> list[tuple[Buffer, list[int]]]:
    """The owners on the host that have no block yet, each with its span and those that lie inside that one."""
    spans, end = walk.graph.spans, 0
    new = [number for number in walk.owners if spans[number].device == "cpu" and not spans[number].block]
    blocks: list[tuple[Buffer, list[int]]] = []
    for number in sorted(new, key=lambda number: (spans[number].address, -spans[number].size)):
        span = spans[number]
        if not (blocks and span.size and span.address + span.size <= end):  # else it is an alias, as by `from_numpy`
            blocks.append((walk.owners[number], []))
            end = span.address + span.size
        blocks[-1][1].append(number)
        span.offset = span.address - spans[blocks[-1][1][0]].address
    return blocks
