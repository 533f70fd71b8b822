"""Whether a sweep explains a log: the closing lines of `explain --run`."""

from peersweep.checks import CHECKS, GROUP_CHECKS
from peersweep.errors import ERRORS, ErrorName
from peersweep.explain.explanation import Explanation, Seen
from peersweep.model import Finding, Report

_DEMONSTRATIONS: dict[tuple[str, ErrorName], str] = {
    ("ranks", "invalid_ordinal"): "starting more ranks than there are GPUs",
    ("wrong_device", "illegal_access"): "launching from a new thread, which starts on GPU 0",
    ("wrong_device", "out_of_memory"): "using CUDA before selecting the device, which fills GPU 0",
    ("offset_devices", "illegal_access"): "taking a position in the GPU list for a device ordinal",
}


def conclude(explanation: Explanation, report: Report) -> str:
    lines = [line for seen in explanation.errors for line in _judge(seen, report)]
    if not lines:
        lines.append("The log holds no known error for the sweep to explain.")
    if report.virtual:
        lines.append(
            "This was a virtual machine: it shows the limits of that shape, not any real GPU's health."
        )
    # A finding can quote the driver or a machine file.
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _judge(seen: Seen, report: Report) -> list[str]:
    subject = f"{seen.error} (line {seen.line})"
    if same := [finding for finding in report.findings if _same(seen, finding)]:
        return [f"The sweep explains the log's {subject}:", *(f"    {finding.summary}" for finding in same)]

    if gaps := _unanswered(seen, report):
        lines = [f"The sweep could not tell about {subject}: {', '.join(gaps)} did not run in full."]
    else:
        gpus = ",".join(str(gpu.index) for gpu in report.gpus)
        lines = [f"The log's {subject} did not show on these GPUs ({gpus})."]
    lines += [f"    A different fault did show: {f.summary}" for f in report.findings if f.verdict == "fault"]
    reproduced = {outcome.check for outcome in report.cases if outcome.verdict == "reproduced"}
    lines += [
        f"    A possible cause, no more, since it happens on any machine: {mistake} ({check})."
        for (check, error), mistake in _DEMONSTRATIONS.items()
        if error == seen.error and check in reproduced
    ]
    return lines


def _same(seen: Seen, finding: Finding) -> bool:
    """Two errors named "other" have nothing in common unless they share a code."""
    return finding.error == seen.error and (seen.error != "other" or finding.code in seen.codes)


def _unanswered(seen: Seen, report: Report) -> list[str]:
    """The checks whose silence proves nothing. A demonstration is no evidence where a real check exists."""
    checks = ERRORS[seen.error].checks
    gaps = []
    for check in [check for check in checks if CHECKS[check].kind != "mistake"] or checks:
        outcomes = [outcome for outcome in report.cases if outcome.check == check]
        answered = {o.devices for o in outcomes if o.verdict not in ("skip", "error")}
        # A pair check skips the pairs that cannot peer, and loses nothing by it.
        skipped_a_count = check in GROUP_CHECKS and any(o.devices not in answered for o in outcomes)
        if (
            not (report.complete and answered)
            or skipped_a_count
            or any(o.verdict == "error" for o in outcomes)
        ):
            gaps.append(check)
    return gaps
