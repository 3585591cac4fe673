"""Further passes, for the data that a pass could not read: what they are asked, and what they add to the result."""

from __future__ import annotations

import dataclasses

from .job import Job, Reads
from .result import Result


def job_for_the_rest(job: Job, result: Result) -> Job | None:
    """The job that would read more than this one has, if any would."""
    readout = result.readout
    if job.reads == Reads.ONE or result.why_stopped:
        return None
    detours = dict(job.detours)
    for loop, batches in readout.detours.items():
        earlier = detours.get(loop, [])
        detours[loop] = [*(batch for batch in batches if batch not in earlier), *earlier]
    whole_loops = sorted({*job.whole_loops, *readout.whole_loops})
    was_cut_off = (readout.was_cut_off or not readout.is_final) and not job.is_rereading
    if not was_cut_off and (detours, whole_loops) == (job.detours, job.whole_loops):
        return None
    knows_a_fault = any(finding.value is not None and finding.op != "backward" for finding in result.findings)
    return dataclasses.replace(
        job, is_rereading=True, knows_a_fault=knows_a_fault, detours=detours, whole_loops=whole_loops
    )


def joined(result: Result, again: Result, reads: Reads) -> Result:
    """A result with what a further pass has read and found."""
    readout = again.readout.after(result.readout)
    found = [one for one in again.findings if not any(map(one.same_fault, result.findings))]
    if not found:
        is_newer = reads == Reads.DATA_ONLY and result.ran_to_its_end and again.ran_to_its_end
        return dataclasses.replace(again if is_newer else result, readout=readout)
    # The code stops at an error, and goes on past a NaN loss.
    errors = [one for one in result.findings if one.value is None]
    losses = [one for one in result.findings if one.value is not None]
    is_out_of_reach = result.readout.is_of_the_whole_run and not errors
    return dataclasses.replace(
        again, findings=[*errors, *found, *losses], is_out_of_reach=is_out_of_reach, readout=readout
    )
