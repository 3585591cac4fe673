"""What makes a long scan quick: it skips calls of modules that it has traced, and does no work for each weight."""

from . import weights
from .repeats import REPEATS

__all__ = ["REPEATS", "install", "weights"]


def install() -> None:
    REPEATS.install()
    weights.install()
