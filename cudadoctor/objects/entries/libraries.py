"""The entries for libraries other than torch, NumPy and pandas."""

from __future__ import annotations

import importlib
from typing import Any

from ..kinds import Form, Kind
from ..recipes import Reader, Recipe, tagged
from ..substitutes import inert
from ..table import Entry
from .plain import Native, set_attributes


class PageObject(Entry):
    """A widget, or anything else that belongs to the notebook's page. It comes back as an object that does nothing."""

    packages = ("IPython", "ipykernel", "ipywidgets", "comm", "google.colab", "cudadoctor.notebook")
    form = Form.BOUNDARY
    when_gone = inert()

    def capture(self, item: Any, kind: Kind, reader: Reader) -> Recipe:
        value = getattr(item, "_trait_values", {}).get("value")  # a slider's value may steer the cell
        return inert(attributes={"value": value} if isinstance(value, (int, float, str, tuple)) else None)


class Tracker(Entry):
    """A run of an experiment tracker. It comes back as an object that does nothing."""

    packages = ("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "trackio", "swanlab")
    form = Form.BOUNDARY
    when_gone = inert()

    def capture(self, item: Any, kind: Kind, reader: Reader) -> Recipe:
        return inert()


class ProgressBar(Entry):
    """A progress bar of tqdm's, around its iterable."""

    bases = ("tqdm.tqdm",)
    is_early = True

    def capture(self, bar: Any, kind: Kind, reader: Reader) -> Recipe:
        return Recipe(self.revive, (vars(bar).get("iterable"), vars(bar).get("total")))

    @staticmethod
    @tagged("progress_bar")
    def revive(iterable: Any, total: int | None) -> Any:
        return importlib.import_module("tqdm").tqdm(iterable, total=total, disable=True)


class SharedState(Entry):
    """One of accelerate's states. All of a class's instances share one dict, which pickle would split up."""

    packages = ("accelerate.state",)

    def covers(self, kind: Kind) -> bool:
        return hasattr(kind.cls, "_shared_state")

    def capture(self, state: Any, kind: Kind, reader: Reader) -> Recipe:
        return Recipe(self.revive, (kind.cls,), dict(vars(state)), fill=set_attributes)

    @staticmethod
    @tagged("shared_state")
    def revive(cls: Any) -> Any:
        state = object.__new__(cls)
        state.__dict__ = cls._shared_state
        return state


class Immutable(Native):
    """A native object of a library whose objects never change."""

    packages = (
        "pyarrow",
        "polars",
        "tokenizers",
        "sentencepiece",
        "tiktoken",
        "regex",
        "_regex",
        "zoneinfo",
        "operator",
    )
    never_changes = True


class Tokenizer(Immutable):
    """A fast tokenizer, which changes only when tokens are added."""

    bases = ("tokenizers.Tokenizer",)

    def fingerprint(self, tokenizer: Any) -> int:
        """Its wrapper sets padding and truncation anew for each call, so those do not matter."""
        return len(tokenizer.get_added_tokens_decoder())
