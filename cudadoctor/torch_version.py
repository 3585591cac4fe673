"""The oldest torch that works. The package does not require it, since installing would then replace the user's."""

from __future__ import annotations

import re

_OLDEST = (2, 10)


class UnsupportedTorch(RuntimeError):
    """The installed torch is too old."""


def check_torch() -> None:
    """Imports torch. Call it before importing any module of ours that uses torch."""
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
        raise UnsupportedTorch(
            f"cudadoctor needs torch {_OLDEST[0]}.{_OLDEST[1]} or newer, and you have {torch.__version__}. "
            "To use cudadoctor, upgrade torch together with torchvision and torchaudio, and then restart Python."
        )
