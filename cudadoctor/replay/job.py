"""What the kernel asks of the worker, as JSON data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

SCAN, FULL, TRACE = "scan", "full", "trace"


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
    edited_modules: list[str] = field(default_factory=list)
    """The user's modules whose files decide their values."""
    ends_at_nan_loss: bool = False
    census_seconds: float | None = None
    """None lets the census finish, and lifts the cap on its rows."""
    copied_databases: list[str] = field(default_factory=list)
