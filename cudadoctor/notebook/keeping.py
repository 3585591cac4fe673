"""What is said about saved variables: that they are safe, that they are waiting, and what came back."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..report import counted, listed
from ..snapshot.archive import Unreadable
from ..snapshot.memory import size_text
from ..snapshot.records import Status
from ..snapshot.saving import Saved
from ..snapshot.store import KEPT_DAYS, Store
from . import page
from .page import NOTHING, Block

if TYPE_CHECKING:
    from ..snapshot.restoring import Outcome, Restored

_MOST_OPEN_ROWS = 12
_GROUPS = {
    "Not saved": [Status.LOST],
    "Only the trained weights are saved": [Status.WEIGHTS_ONLY],
    "Saved, but with a difference": [Status.MAY_BE_OLDER, Status.READ_LATE, Status.WITHOUT_A_PART],
}


def what_is_safe(saved: Saved, moment: str) -> Block:
    count = sum(record.comes_back for record in saved.records.values())
    lead = f"{counted(count, 'variable')} ({size_text(saved.size)}) {'is' if count == 1 else 'are'} saved,"
    blocks = [page.sentence(moment, lead=lead)]
    for title, statuses in _GROUPS.items():
        if reasons := {name: f"it {record.why}" for name, record in saved.records.items() if record.status in statuses}:
            grid = page.grid(["variable", "why"], sorted(reasons.items()), prose=True)
            blocks.append(page.folded(f"{title}: {listed(reasons)}", grid))
    return page.stack(*blocks)


def why_not_saved(error: BaseException) -> str:
    reason = "you interrupted it" if isinstance(error, KeyboardInterrupt) else getattr(error, "strerror", None) or error
    return (
        f"Saving failed: {reason}. Free some space, or set `%config CudaDoctor.state_folder`, and run "
        "`%cudadoctor restart` to try again. `%cudadoctor restart --discard` restarts without saving."
    )


def _contents(store: Store, path: Path) -> str:
    try:
        archive = store.open(path)
    except (Unreadable, OSError) as error:
        return f"a file that cannot be used ({error})"
    when = time.strftime("%d %b at %H:%M", time.localtime(archive.manifest["saved_at"]))
    count = sum(record.comes_back for name, record in archive.records.items() if ":" not in name)
    return f"{counted(count, 'variable')} ({size_text(path.stat().st_size)}), saved on {when}"


def waiting(store: Store) -> Block:
    contents = _contents(store, store.newest)
    return page.notice(f"Saved variables are waiting: {contents}. `%cudadoctor restore` brings them back.", page.GOOD)


def stored(store: Store) -> str:
    if not store.files:
        return "nothing"
    files = [
        f"{_contents(store, path)}, in `{path}`" + (" (`restore --previous`)" if path == store.previous else "")
        for path in store.files
    ]
    return f"{'; '.join(files)}. `%cudadoctor delete` removes it now; otherwise it goes within {KEPT_DAYS} days."


def restored_card(result: Restored) -> Block:
    back = [one for one in result.outcomes if one.restored]
    missing = [one for one in result.outcomes if not one.restored]
    # What needs attention comes first, and a long tail is folded away.
    rows = missing + sorted(back, key=lambda one: (not one.note, one.kind == "module"))
    shown = max(_MOST_OPEN_ROWS, sum(bool(one.note) for one in rows))
    return page.box(
        page.GOOD if result.exhausted else page.UNSURE,
        page.heading(f"{counted(len(back), 'variable')} came back" + f"; {len(missing)} did not" * bool(missing)),
        *(page.sentence(note) for note in result.notes),
        _outcomes(rows[:shown]) if rows else NOTHING,
        page.folded(f"{len(rows) - shown} more came back", _outcomes(rows[shown:])) if rows[shown:] else NOTHING,
    )


def _outcomes(outcomes: list[Outcome]) -> Block:
    rows = [[one.name, one.kind, "yes" if one.restored else "no", one.note] for one in outcomes]
    noted = any(one.note for one in outcomes)
    return page.grid(["variable", "type", "restored", "note" * noted], rows, prose=True)
