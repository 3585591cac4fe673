"""The card for a dead context, with its buttons. Nothing that the user needs lives only in a widget."""

from __future__ import annotations

from typing import Any

from ...archive import Contents
from ...render import cards, markup
from ...render.markup import NOTHING, Markup
from ...render.wording import caveats_of, naming_news, out_of_time
from ...replay.session import Options
from ..incident import Incident
from ..notebook import Notebook
from ..outlets import Outlet
from ..replays.replay import Replay
from ..saves import next_steps, save_cards
from ..saves.restart import Restarter
from .controls import beside_its_command, button
from .panel import Panel
from .showing import ReplayButton


class Prompt:
    """The outputs under the cell that failed."""

    def __init__(self, notebook: Notebook, incident: Incident) -> None:
        self._notebook = notebook
        self._incident = incident
        self._front_end = notebook.front_end
        self._outlet = Outlet(self._card())

    def add_sample(self) -> None:
        """Shows the sample, if it has been found since the card was drawn."""
        note = naming_news(self._incident.report)
        if note and self._front_end.can_update:
            self._outlet.show(self._card())
        elif note:
            Outlet(markup.sentence(note))

    def offer(self, replay: Replay | None, restarter: Restarter) -> None:
        """Shows the buttons. `replay` is of the failed cell, if that is known."""
        if not self._front_end.has_buttons:
            return

        def restart(_: Any) -> None:
            """Restarts through the kernel, so it saves first, and can never restart a later kernel."""
            restarter.restart(panel.say, self._incident)

        controls = []
        if replay_button := replay and ReplayButton("Replay on the CPU", "%cudacheck", replay, Options()):
            controls.append(replay_button.control)
        if self._front_end.relaunches:
            restart_button = button("Restart the kernel" if self._incident.saved else "Save and restart", "primary")
            restart_button.on_click(restart)
            controls.append(beside_its_command("%cudadoctor restart", restart_button))
        if controls:
            panel = Panel(self._notebook, controls)
            if replay_button:
                replay_button.place(panel, above=next(iter(self._incident.report.findings), None))

    def _card(self) -> Markup:
        return markup.box(
            markup.BAD,
            self._answer(),
            markup.divider(),
            markup.sentence(
                "You must restart the kernel to use the GPU again. The traceback above may show the wrong line.",
                lead="The CUDA context is corrupted.",
            ),
            self._next_step(),
            cards.to_share(self._incident.report),
        )

    def _answer(self) -> Markup:
        incident, report = self._incident, self._incident.report
        line = incident.assert_line
        own_words = markup.folded("The GPU's own message", markup.code(line)) if line else NOTHING
        if report.findings:
            first = cards.diagnosis(report.findings[0], own_words, then=NOTHING)
            others = (cards.diagnosis(one, then=NOTHING) for one in report.findings[1:])
            return markup.join(first, *others, markup.bullets([*out_of_time(report), *caveats_of(report)]))
        return markup.join(
            markup.heading(f"The GPU has stopped: {incident.death.message}"),
            markup.sentence(" ".join([incident.death.explanation, *report.notes, *caveats_of(report)])),
            markup.sentence(self._how_to_find_it(), lead="To look for the bad value,"),
            own_words,
        )

    def _how_to_find_it(self) -> str:
        cell = self._incident.cell
        how = "put `%%cudacheck` at the top of the cell that failed, and run it again."
        if cell:
            how += f" `%cudacheck` alone does that for {cell.name}."
        if self._incident.frozen.is_late:
            how += " If that cannot tell, `%cudacheck --from-top` runs all your cells again on the CPU."
        return how

    def _next_step(self) -> Markup:
        incident = self._incident
        if incident.save_error:
            return markup.sentence(save_cards.why_not_saved(incident.save_error), lead="Your variables are not saved.")
        if not incident.saved:
            return markup.sentence("`%cudadoctor restart` saves them first.", lead="Your variables are not saved yet.")
        file = incident.saved.file
        contents = file.contents if file and isinstance(file.contents, Contents) else None
        how = save_cards.how_to_bring_back(incident.saved, self._notebook.lookup)
        finding = next(iter(incident.report.findings), None)
        is_by_itself = save_cards.resumes_by_itself(incident.saved, self._notebook.lookup)
        steps = next_steps.at_the_failure(finding, self._front_end, contents, how, is_by_itself)
        return markup.join(incident.what_is_safe(), steps)
