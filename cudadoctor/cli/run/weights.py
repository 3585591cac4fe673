"""`--save`: the weights of the models in the failing frames, written as `%cudadoctor export` writes them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from filelock import FileLock

from ...program import Script, is_users_file
from ...remarks import Remark, Topic
from .mailbox import Fault, Mailbox


@contextlib.contextmanager
def save_once(mailbox: Mailbox, frames: list[FrameType], fault: Fault) -> Iterator[list[Remark]]:
    """Saves the weights, and gives the remarks on that.

    Only the process that failed first saves. The others wait for it, since their exit would end the whole job.
    """
    assert mailbox.weights_folder
    lock, claim = FileLock(Path(mailbox.folder, "weights.lock")), Path(mailbox.folder, "weights.claimed")
    with lock:
        if claim.exists():
            yield []
            return
        claim.touch()
        try:
            remarks = _save(frames, Path(mailbox.weights_folder))
        except Exception as error:
            remarks = [Topic.WEIGHTS_NOT_WRITTEN(why=getattr(error, "strerror", None) or str(error))]
        else:
            remarks += [Topic.WEIGHTS_OF_ONE_RANK(rank=fault.rank)] if fault.world_size > 1 else []
        yield remarks


def _save(frames: list[FrameType], folder: Path) -> list[Remark]:
    from ...snapshot.checkpoint import Checkpoints
    from ...snapshot.exporting import export
    from ...snapshot.saving import the_present, weights_of
    from ...snapshot.training.frames import local_models

    outermost = next((frame for frame in reversed(frames) if is_users_file(frame.f_code.co_filename)), frames[-1])
    script = Script.of(outermost)
    state = the_present(Checkpoints(script))
    state.walk.add_values(local_models(frames, script))
    weights = weights_of(state)
    if not weights:
        raise LookupError("no model was found in the functions that were running")
    files = export([one for one in weights if one.state], folder)
    return [
        *(Topic.WEIGHTS_WRITTEN(name=file.weights.name, line=file.loading_line) for file in files),
        *(Topic.WEIGHTS_INCOMPLETE(name=one.name, why=one.lacks) for one in weights if one.lacks),
    ]
