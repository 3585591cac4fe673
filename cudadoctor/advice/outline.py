"""A script keeps its variables in functions such as `main`, where a notebook has them at its top level."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ..program import Script
from ..rules.sites import MODULE_CALL, Line
from ..trails import Code
from .history import History, RunningFunction


class Outline:
    """The script's top level, with the running functions in which each name means one thing."""

    def __init__(self, script: Script, frames: Sequence[FrameType], lines: Sequence[Line]) -> None:
        """Both come innermost first. `lines` are where the frames were when the op was called."""
        self.namespace: dict[str, Any] = dict(script.namespace)
        self._script, self._lines, self._frames = script, {line.code: line.number for line in lines}, list[FrameType]()
        for frame in reversed(frames):
            if frame.f_code is MODULE_CALL:
                break
            if frame.f_code in self._lines and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                own = dict(frame.f_locals)
                if any(self._means_something_else(name, value) for name, value in own.items()):
                    break
                self.namespace |= own
                self._frames.append(frame)

    def history(self, imported: Sequence[Code]) -> History:
        [code], path = self._script.cells, self._script.path
        # Under `mp.spawn` or pytest, the top level has ended before the function starts.
        top = next((line for own, line in self._lines.items() if own.co_name == "<module>"), code.count("\n") + 1)
        calls = [RunningFunction(0, top, is_direct=True)]
        for frame in self._frames:
            if frame.f_code.co_filename != path:
                break
            is_direct = frame.f_back is not None and frame.f_back.f_code in self._lines
            calls.append(RunningFunction(frame.f_code.co_firstlineno, self._lines[frame.f_code], is_direct))
        return History.of_script(path, code, calls, imported)

    def _means_something_else(self, name: str, value: Any) -> bool:
        known = self.namespace.get(name, value)
        return known is not value and not issubclass(type(known), (ModuleType, FunctionType, type))
