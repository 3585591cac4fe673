"""What a report says of the data that was read, and of the data that was not."""

from __future__ import annotations

from ..remarks import Remark, Topic
from ..render.wording import Teller
from .job import Reads
from .readout import Readout


def why_unfinished(readout: Readout, reads: Reads) -> Remark | None:
    """Why a replay that was to read all the data cannot say that it is in range."""
    names = [name for name, split in readout.splits.items() if not split.is_read]
    return Topic.DATA_LEFT_UNREAD(datasets=names) if names and reads != Reads.ONE else None


def tell_coverage(tell: Teller, readout: Readout, reads: Reads, command: str) -> None:
    """Fills in the coverage and the bad samples. `command` is the one that reads everything."""
    report, splits = tell.report, list(readout.splits.values())
    report.coverage = [split.coverage for split in splits]
    report.bad_samples = [sample for split in splits for sample in split.bad_samples]
    adds_up = all(split.checked == split.samples for split in splits) and not readout.unread
    report.covers_all = adds_up and (len(splits) > 1 or any(not split.is_a_part for split in splits))
    census = next((finding.census for finding in report.findings if finding.census), None)
    if census:
        census.dataset = readout.failing

    tell.note(*(remark for split in splits for remark in split.remarks if _matters(remark, reads)))
    is_about_data = report.verdict == "clean" or any(finding.has_table for finding in report.findings)
    if reads == Reads.ONE and not is_about_data:
        return
    goes_further = readout.stopped_early if reads == Reads.DATA_ONLY else reads == Reads.ONE and bool(report.findings)
    if readout.unread:
        tell.note(Topic.SPLITS_NOT_READ(names=readout.unread, command=command if goes_further else None))
    if reads == Reads.ONE:
        others = [split for split in splits if not (census and split.dataset == census.dataset)]
        if (census and census.has_more) or not all(split.is_read for split in others):
            tell.note(Topic.MORE_TO_READ(command=command))
    elif readout.stopped_early and readout.is_final:
        tell.note(Topic.LATER_CODE_NOT_REACHED())
    elif readout.skipped_batches and reads == Reads.ALL:
        tell.note(Topic.EPOCHS_CUT_SHORT())
    if reads != Reads.ONE and not splits and any(report.checked.values()):
        tell.note(Topic.NO_LOADER())


def _matters(remark: Remark, reads: Reads) -> bool:
    """Whether a remark on one dataset is worth saying. A finding's census has its own words for a plain replay."""
    if reads == Reads.ALL and Topic.of(remark) is Topic.NOT_FOLLOWED:
        return not remark["is_read"]
    return reads != Reads.ONE
