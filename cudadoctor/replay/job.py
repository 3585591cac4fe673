"""What the kernel asks of the worker, as JSON data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

SCAN, FULL, TRACE = "scan", "full", "trace"
SCAN_CAVEAT = (
    "The fast scan found this in your real data, but the weights were not computed, so it may have passed over "
    "an earlier fault in the arithmetic. `--full` computes everything."
)


@dataclass
class Job:
    source: str
    archive: str
    scratch: str
    history: list[str]
    """The notebook's cells so far, which advice reads."""
    absent: list[str]
    """The notebook's variables that the archive does not hold."""
    gpus: list[dict[str, Any]]
    checks_devices: bool
    environment: dict[str, str]
    method: str = FULL
    opposite: bool = False
    """Read each placeholder as far as possible from how the first pass read it."""
    modules: list[str] = field(default_factory=list)
    """Libraries to import ahead of time."""
