"""How each type of object can be read without running any of its code."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import struct
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..libraries import TENSOR, belongs_to, class_field, lineage_of, module_of
from ..program import MAIN, globals_of_module, is_users_module

# These lead to the whole kernel, to other processes or to the network.
FRONT_END = frozenset({"IPython", "ipykernel", "ipywidgets", "comm", "google.colab", "cudadoctor.notebook"})
TRACKERS = frozenset({"wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "trackio", "swanlab"})
CONNECTIONS = frozenset({"zmq", "tornado", "asyncio", "jupyter_client", "multiprocessing", "concurrent"})

NUMBERS = frozenset({int, float, complex, bool, type(None)})
TEXTS = frozenset({str, bytes})
ATOMS = NUMBERS | TEXTS
LONG_TEXT = 4096

_CONSTANTS = {
    *(f"builtins.{name}" for name in ("int", "float", "complex", "str", "bytes", "NoneType", "range", "slice")),
    *(f"builtins.{name}" for name in ("ellipsis", "NotImplementedType", "code", "wrapper_descriptor")),
    *(f"builtins.{name}_descriptor" for name in ("getset", "member", "method", "classmethod")),
    *(f"torch.{name}" for name in ("dtype", "device", "layout", "memory_format", "Size", "finfo", "iinfo")),
    *(f"datetime.{name}" for name in ("date", "time", "timedelta", "tzinfo")),
    *("enum.Enum", "decimal.Decimal", "re.Pattern", "types.GenericAlias", "types.UnionType", "logging.Logger"),
    *("numpy.generic", "numpy.dtype", "pathlib.PurePath", "pathlib._local.PurePath", "tokenizers.AddedToken"),
}
_BOUNDARIES = {"builtins.frame", "builtins.traceback", "threading.Thread", "logging.Handler"}
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, tuple, set, collections.deque)
_BASES = (*_CONTAINERS, types.SimpleNamespace, object)
_SETTINGS = {
    collections.defaultdict: vars(collections.defaultdict)["default_factory"],
    collections.deque: vars(collections.deque)["maxlen"],
}
_POINTER, _MANAGED_DICT = struct.calcsize("P"), 1 << 4


class SlotState(enum.Enum):
    """What stands for a slot that has no value."""

    EMPTY = "it has no value"


class Form(enum.Enum):
    """The way in which an object can be read."""

    CONSTANT = "it never changes and leads to nothing large, so it can simply be held"
    PLAIN = "all of its state is in its items, its `__dict__` and its slots"
    NATIVE = "it has state that only its own code can read"
    BOUNDARY = "it belongs to this process, and what lies behind it is not the user's data"
    CLASS = "a class"
    MODULE = "an imported module"


class Kind(NamedTuple):
    """What is known of one class."""

    cls: type
    form: Form
    lineage: frozenset[str]
    """The full names of the class and of its bases."""
    base: Any
    """The built-in type that a plain object is stored as."""
    attributes: Any
    """The descriptor of its `__dict__`, if it has one."""
    slots: tuple[Any, ...]
    methods: dict[str, Any]
    """Those that we care about, as found in the class."""
    takes_weak_references: bool
    is_container: bool
    is_dict: bool

    def fields_of(self, item: Any) -> list[Any]:
        """A plain object's setting, if its base type has one besides its items, and then its slots."""
        setting = _SETTINGS.get(self.base)
        return [setting and setting.__get__(item)] + [_slot_value(item, slot) for slot in self.slots]

    def items_of(self, item: Any) -> list[Any]:
        """A plain container's items. For a dict, its keys and then its values."""
        if self.cls is dict:
            return [*item, *item.values()]
        if not self.is_dict:
            return list(self.base.__iter__(item))
        keys = list(dict.keys(item))
        # An OrderedDict keeps an order of its own, but reading that would hash the keys.
        if self.base is collections.OrderedDict and ATOMS.issuperset(map(type, keys)):
            return [*self.base.keys(item), *self.base.values(item)]
        return [*keys, *dict.values(item)]

    def sample_of(self, item: Any, count: int = 8) -> list[Any]:
        """A few items of a long container, which stand for the rest."""
        if self.base in (list, tuple):
            step = max(self.base.__len__(item) // count, 1)
            return list(self.base.__getitem__(item, slice(None, None, -step)))
        ends: list[Iterable[Any]]
        if self.is_dict:
            ends = [dict.values(item), reversed(dict.values(item))]
        else:
            ends = [self.base.__iter__(item)] + ([] if self.base is set else [self.base.__reversed__(item)])
        return [one for end in ends for one in itertools.islice(end, count // 2)]


def _slot_value(item: Any, slot: Any) -> Any:
    try:
        return slot.__get__(item)
    except AttributeError:
        return SlotState.EMPTY


def is_imported(value: Any) -> bool:
    """Whether it is a library's module, or a class or function from one. The user's own modules hold their settings."""
    kind = kind_of(type(value))
    if kind.cls in (types.FunctionType, types.BuiltinFunctionType):
        module = value.__module__
    elif kind.form in (Form.MODULE, Form.CLASS):
        module = module_of(value) if kind.form is Form.CLASS else globals_of_module(value).get("__name__")
    else:
        return belongs_to(kind.cls, "typing", "__future__")
    return module not in (MAIN, None) and not is_users_module(module)


def kind_of(cls: type) -> Kind:
    # The program's own classes are not cached here, since that would keep them and their attributes alive.
    return _classify(cls) if module_of(cls) == MAIN else _classify_once(cls)


def kind_finder() -> Callable[[type], Kind]:
    """A faster `kind_of`, for the length of one walk."""
    return functools.cache(kind_of)


def _classify(cls: type) -> Kind:
    mro = class_field(cls, "__mro__")
    lineage = lineage_of(cls)
    base = next(one for one in _BASES if any(one is parent for parent in mro))
    members = [class_field(one, "__dict__") for one in mro]
    descriptors = (types.GetSetDescriptorType, types.MemberDescriptorType)
    attributes = next((one["__dict__"] for one in members if type(one.get("__dict__")) in descriptors), None)
    slots = tuple(
        slot
        for one in members
        if "__slots__" in one
        for slot in one.values()
        if type(slot) is types.MemberDescriptorType
    )
    names = (
        "__getstate__",
        "__reduce__",
        "__reduce_ex__",
        "__setstate__",
        "__del__",
        "__call__",
        "__next__",
        "__get__",
        "close",
    )
    methods = {name: one[name] for one in reversed(members) for name in names if name in one}

    if "builtins.type" in lineage:
        form = Form.CLASS
    elif "builtins.module" in lineage:
        form = Form.MODULE
    elif lineage & _CONSTANTS or module_of(cls) in ("typing", "typing_extensions", "__future__"):
        form = Form.CONSTANT
    elif lineage & _BOUNDARIES or belongs_to(cls, *FRONT_END | TRACKERS | CONNECTIONS):
        form = Form.BOUNDARY
    elif _has_native_state(cls, base, len(slots)) or (attributes is None and class_field(cls, "__dictoffset__")):
        form = Form.NATIVE
    else:
        form = Form.PLAIN
    # `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
    is_weak = bool(class_field(cls, "__weakrefoffset__")) and TENSOR not in lineage
    own = base if form is Form.PLAIN else None
    return Kind(
        cls, form, lineage, own, attributes, slots, methods, is_weak, own in _CONTAINERS, own in _CONTAINERS[:3]
    )


_classify_once = functools.lru_cache(maxsize=4096)(_classify)


def _has_native_state(cls: type, base: type, slots: int) -> bool:
    """Whether its instances are larger than Python would have made them, or are made by compiled code."""
    added = [one for one in class_field(cls, "__mro__") if not any(one is known for known in base.__mro__)]
    if any(type(class_field(one, "__dict__").get("__new__")) is types.BuiltinFunctionType for one in added):
        return True
    has_dict = class_field(cls, "__dictoffset__") and not class_field(cls, "__flags__") & _MANAGED_DICT
    pointers = [
        has_dict and not base.__dictoffset__,
        class_field(cls, "__weakrefoffset__") > 0 >= base.__weakrefoffset__,
    ]
    return class_field(cls, "__basicsize__") > base.__basicsize__ + _POINTER * (slots + sum(map(bool, pointers)))
