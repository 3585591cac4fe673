"""Runs a script as `python` would, and reads the shell commands that only start one."""

from __future__ import annotations

import builtins
import contextlib
import importlib.machinery
import os
import re
import shlex
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

from ...program import MAIN, is_users_module
from ...remarks import Topic
from . import fresh
from .checking import elsewhere
from .checking.errors import report_error
from .cuda import distributed
from .current import PASS

# Where the output goes does not matter to a replay.
_REDIRECTIONS = re.compile(r"(\s+(2>&1|[12&]?>>?\s*[\w./-]+|\|&?\s*tee(\s+[\w./-]+)+))+\s*$")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`]*\"""")
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_LAUNCHERS = (["torchrun"], ["accelerate", "launch"], ["-m", "torch.distributed.run"])


class Command(NamedTuple):
    """One run of a script."""

    arguments: list[str]
    """Its `sys.argv`."""
    folder: str = "."
    variables: tuple[str, ...] = ()
    """Each is `NAME=VALUE`."""
    is_distributed: bool = False


def command_in(text: str) -> Command | None:
    """Reads `[cd FOLDER &&] [NAME=VALUE …] python SCRIPT.py [ARGUMENT …]`, or a launcher's form of it."""
    text = _REDIRECTIONS.sub("", text.replace("\\\n", " "))
    try:
        words = shlex.split(text.replace("\\", "/") if os.name == "nt" else text, comments=True)
    except ValueError:
        return None
    folder, variables, unquoted = ".", [], _QUOTED.sub("", text).partition(" #")[0]
    if words[:1] == ["cd"] and words[2:3] == ["&&"]:
        folder, words, unquoted = words[1], words[3:], unquoted.replace("&&", "", 1)
    if re.search(r"[|&;<>$`*?~()\n]", unquoted):  # only a shell knows what these mean
        return None
    while words and re.match(r"\w+=", words[0]):
        variables.append(words.pop(0))
    words = words[2:] if words[:2] == ["cudadoctor", "run"] else words
    at = next((at for at, word in enumerate(words) if word.endswith(".py")), 0)
    start = [word for word in words[:at] if word not in ("-u", "-B")]
    is_python = bool(start and _PYTHON.fullmatch(os.path.basename(start[0])))
    rest = start[1:] if is_python else start
    is_distributed = any(rest[: len(launcher)] == launcher for launcher in _LAUNCHERS)
    if is_distributed or (is_python and not rest):
        return Command(words[at:], folder, tuple(variables), is_distributed)
    return None


def run(command: Command) -> None:
    """Runs the script. It returns only if that has ended well."""
    with _as_its_own_process(command) as module:
        try:
            with open(module.__file__ or "", "rb") as file:
                code = compile(file.read(), file.name, "exec", dont_inherit=True)
            exec(code, vars(module))
        except SystemExit as leaving:
            if leaving.code:
                PASS.stop(Topic.EXITED(status=repr(leaving.code), subject="script"))
        except BaseException as error:
            report_error(error)
        elsewhere.wait_for_threads()


@contextlib.contextmanager
def _as_its_own_process(command: Command) -> Iterator[types.ModuleType]:
    """A context with a new `__main__`.

    A cell that started the script gets its own modules, path, folder and environment back.
    """
    argv, path, folder, environment = sys.argv, sys.path[:], os.getcwd(), dict(os.environ)
    notebooks = _take_users_modules() | {MAIN: sys.modules[MAIN]}
    os.chdir(command.folder)
    os.environ.update(variable.partition("=")[::2] for variable in command.variables)
    sys.argv, file = list(command.arguments), os.path.join(os.getcwd(), command.arguments[0])
    fresh.import_first_from(os.path.dirname(os.path.realpath(file)))
    sys.modules[MAIN] = module = types.ModuleType(MAIN)
    loader = importlib.machinery.SourceFileLoader(MAIN, file)
    vars(module).update(__file__=file, __builtins__=builtins, __cached__=None, __loader__=loader)
    if command.is_distributed:
        distributed.be_a_world_of_one()
    yield module
    _take_users_modules()
    sys.modules.update(notebooks)
    sys.argv, sys.path[:] = argv, path
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)


def _take_users_modules() -> dict[str, types.ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if is_users_module(name)}
