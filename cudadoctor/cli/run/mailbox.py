"""A folder through which the watched processes tell `cudadoctor run` what they saw."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

_VARIABLE = "CUDADOCTOR_RUN"
_USER, _FAULT = ".user", ".fault"


class Fault(NamedTuple):
    """The first in one process."""

    time: float
    rank: int | None
    world_size: int
    report: dict[str, Any]


class Mailbox(NamedTuple):
    """The folder, and the options of the command, which its processes inherit."""

    folder: str
    uses_recorder: bool
    weights_folder: str | None

    @classmethod
    def inherited(cls) -> Mailbox | None:
        return cls(*json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self)}

    def post_use_of_cuda(self, rank: int | None) -> None:
        self._post(_USER, rank)

    def post_fault(self, fault: Fault) -> None:
        """Posts this process's fault, in the place of what it has posted before."""
        self._post(_FAULT, fault)

    def cuda_users(self) -> list[int | None]:
        """The rank of each process that has used CUDA."""
        return self._read(_USER)

    def faults(self) -> list[Fault]:
        """The fault of each process that had one, oldest first."""
        return sorted((Fault(*one) for one in self._read(_FAULT)), key=lambda fault: fault.time)

    def _post(self, kind: str, data: Any) -> None:
        path = os.path.join(self.folder, str(os.getpid()))
        with open(path, "w", encoding="utf-8") as file:
            json.dump(data, file)
        os.replace(path, path + kind)  # the process may be killed at any moment

    def _read(self, kind: str) -> list[Any]:
        found = []
        for name in os.listdir(self.folder) if os.path.isdir(self.folder) else ():
            if name.endswith(kind):
                with open(os.path.join(self.folder, name), encoding="utf-8") as file:
                    found.append(json.load(file))
        return found
