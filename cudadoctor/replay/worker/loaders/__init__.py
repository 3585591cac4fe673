"""Follows each loader through its epochs, with one adapter for each kind, so that any sample can be read again."""

from . import of_fastai, of_torch
from .epochs import RECENT, Batch, Epoch
from .feeds import Feed, Sample, as_in_a_loader
from .fields import Path, leaf_at, leaves_of, numbers_of

__all__ = [
    "RECENT",
    "Batch",
    "Epoch",
    "Feed",
    "Path",
    "Sample",
    "as_in_a_loader",
    "install",
    "leaf_at",
    "leaves_of",
    "numbers_of",
]


def install() -> None:
    of_torch.install()
    of_fastai.install()
