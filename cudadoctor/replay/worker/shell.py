"""The IPython shell that runs the cell in the worker, so that magics and rich output work."""

from __future__ import annotations

import base64
import json
import sys
from typing import Any, NoReturn

from IPython.core.alias import Alias
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .channel import Channel
from .checking.errors import report_error
from .current import PASS

_HARMLESS_MAGICS = {
    "autoreload",
    "aimport",
    "config",
    "load_ext",
    "reload_ext",
    "matplotlib",
    "cudadoctor",
    "tensorboard",
}
_SHELL_MAGICS = {"pip", "conda", "mamba", "micromamba", "uv", "sx", "system", "!", "sc", "script", "bash", "sh", "cmd"}


class _Publisher(DisplayPublisher):
    def publish(self, data: dict[str, Any], metadata: Any = None, *_: Any, **options: Any) -> None:
        # A widget's model would live in this process, where the page cannot reach it.
        bundle = {
            kind: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for kind, value in data.items()
            if "widget" not in kind
        }
        self.shell.channel.send(
            "display",
            data=json.loads(json.dumps(bundle, default=str)),
            metadata=json.loads(json.dumps(metadata or {}, default=str)),
            id=(options.get("transient") or {}).get("display_id"),
            update=bool(options.get("update")),
        )

    def clear_output(self, wait: bool = False) -> None:
        """It would wipe our own output too."""


class _LastValue(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, data: dict[str, Any], metadata: Any = None) -> None:
        self.shell.display_pub.publish(data, metadata)


class Shell(InteractiveShell):
    channel: Channel

    @classmethod
    def create(cls, channel: Channel, folder: str) -> Shell:
        config = Config({"HistoryManager": {"enabled": False}})
        shell = cls.instance(
            config=config, ipython_dir=folder, display_pub_class=_Publisher, displayhook_class=_LastValue
        )
        shell.channel = channel
        return shell

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> NoReturn:
        """Every uncaught error comes here, also one that a magic such as `%time` would swallow."""
        error = (exc_tuple or sys.exc_info())[1]
        assert error
        report_error(error)

    def showsyntaxerror(self, *_: Any, **__: Any) -> NoReturn:
        self.showtraceback()

    showindentationerror = show_usage_error = showsyntaxerror

    def ask_exit(self) -> NoReturn:
        report_error(SystemExit())

    def system(self, command: str) -> None:
        skip_command("!" + command)

    def getoutput(self, command: str, *_: Any, **__: Any) -> list[str]:
        skip_command("!" + command)
        return []

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name in _SHELL_MAGICS or isinstance(self.find_line_magic(magic_name), Alias):
            return skip_command(f"%{magic_name} {line}")
        if magic_name in _HARMLESS_MAGICS:
            return None
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name in _SHELL_MAGICS or magic_name in self.magics_manager.registry["ScriptMagics"].script_magics:
            return skip_command(f"%%{magic_name}")
        return super().run_cell_magic(magic_name, line, cell)


def skip_command(command: str) -> None:
    PASS.skip(f"The shell command `{command.strip()[:80]}` was not run.")
