"""Which of the notebook's variables a cell can touch."""

from __future__ import annotations

import ast
import dis
import functools
import re
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple

_BY_STRING = {"eval", "exec", "globals", "locals", "vars"}
_MAGIC_CALLS = {"run_line_magic", "run_cell_magic", "system", "getoutput"}
_SHELLS_OWN = re.compile(r"In|Out|get_ipython|exit|quit|_+|_i+|_i?\d+|_[iod]h|__\w+__|_exit_code")
_ESCAPE = re.compile(r"""(\\[\\'"N{}\r])|\\.""")
EVERYTHING = "*"


class Reach(NamedTuple):
    names: frozenset[str]
    """Read or bound. Holds EVERYTHING if the code can name variables with strings."""
    deletes: bool = False

    def among(self, namespace: Mapping[str, Any]) -> list[str]:
        return variables(namespace if EVERYTHING in self.names else sorted(self.names), namespace)


ALL = Reach(frozenset([EVERYTHING]))


def variables(names: Iterable[str], namespace: Mapping[str, Any]) -> list[str]:
    """Those names that are the user's variables, and not IPython's."""
    return [
        name
        for name in list(names)
        if name in namespace
        and isinstance(name, str)
        and not _SHELLS_OWN.fullmatch(name)
        and not (name == "open" and _is_ipythons(namespace[name]))
    ]


def _is_ipythons(function: Any) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("IPython")


def reach_of(python: str) -> Reach:
    """For a cell whose magics IPython has already turned into calls."""
    try:
        # Without its escapes, or Python would warn twice about a bad one.
        tree = ast.parse(_ESCAPE.sub(lambda match: match[1] or " ", python))
    except (SyntaxError, ValueError, RecursionError):
        return Reach(frozenset())
    names, deletes = set(), False
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Delete):
            deletes = True
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "@" in node.value:
            names.update(re.findall(r"@(\w+)", node.value))  # DataFrame.query
        elif isinstance(node, ast.Call):
            names.update(_named_in_strings(node))
    return Reach(frozenset(names), deletes)


def _named_in_strings(call: ast.Call) -> list[str]:
    if isinstance(call.func, ast.Name) and call.func.id in _BY_STRING:
        return [] if call.func.id == "vars" and call.args else [EVERYTHING]
    if isinstance(call.func, ast.Attribute) and call.func.attr in _MAGIC_CALLS:
        texts = [str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)]
        return [EVERYTHING] if texts[:1] == ["run"] else re.findall(r"[^\W\d]\w*", " ".join(texts))
    return []


@functools.lru_cache(maxsize=4096)
def globals_of(code: CodeType) -> frozenset[str]:
    names = {one.argval for one in dis.get_instructions(code) if one.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= globals_of(constant)
    return frozenset(names | {EVERYTHING} if names & {"eval", "exec", "globals"} else names)
