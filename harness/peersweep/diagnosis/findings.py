"""Findings from a report's cases: cause, cure, evidence and replay line, put together."""

from collections.abc import Sequence

from peersweep.diagnosis import wording
from peersweep.diagnosis.causes import Cause
from peersweep.diagnosis.cures import Pharmacy
from peersweep.diagnosis.lab import Lab, no_lab, within
from peersweep.diagnosis.localise import localise
from peersweep.errors import ERRORS
from peersweep.judge import SEVERITY
from peersweep.model import Cure, Finding, Gpu, Gpus, Outcome, Remedy, Report

SLOW_MARGIN = 2  # a replay has no siblings to go by. Twice a slow link's speed is still under their median


def diagnose(
    report: Report,
    lab: Lab = no_lab,
    usable: Gpus = (),
    installed: Sequence[Gpu] = (),
    as_given: bool = False,
) -> list[Finding]:
    """The report's own findings, which need no case, and one for each cause among its cases.

    Without a lab nothing is shrunk and no cure is tried. `as_given` says that the caller chose the case.
    """
    known = report.findings
    outcomes = [outcome for outcome in report.cases if not _covered(outcome, known)]
    causes = localise(outcomes, within(report.options.budget, lab), report.options.stacks)
    on_the_machine = [c for c in causes if c.verdict != "error" and not c.witness.extra_rank]
    pharmacy = Pharmacy(
        lab,
        usable,
        frozenset(link.pair for link in report.links if link.peer),
        report.options.stacks,
        lambda gpus: wording.selecting(gpus, list(installed)),
        faults=[cause for cause in on_the_machine if cause.verdict == "fault"],
        avoid={frozenset(site) for found in known if found.verdict == "fault" for site in _sites(found)},
    )
    for found in known:
        if found.verdict == "fault" and found.cure and (remedies := pharmacy.remedies(None)):
            found.cure = _cure([*remedies, *found.cure.remedies])

    failing = {outcome.devices for outcome in report.cases if outcome.verdict not in ("pass", "skip")}
    right = {outcome.devices for outcome in report.cases if set(outcome.right) - {"staged"}} - failing
    findings = list(known)
    for cause in causes:
        cause.smallest |= as_given
        remedies = (
            pharmacy.remedies(cause if cause in on_the_machine else None) if cause.verdict != "error" else []
        )
        findings.append(_finding(cause, report, right, remedies))
    return sorted(findings, key=lambda finding: -SEVERITY.index(finding.verdict))


def advice(text: str) -> Cure:
    """What to do next, where nothing could be tried."""
    return _cure([Remedy(text, (), verified=False)])


def _finding(cause: Cause, report: Report, right: set[Gpus], remedies: list[Remedy]) -> Finding:
    flags = []
    if cause.verdict == "fault" and cause.failures < cause.tries:
        flags += ["--repeat", str(min(1000, 10 * cause.tries // cause.failures))]
    if cause.error == "hang":
        flags += ["--timeout", f"{report.options.timeout:g}"]
    if cause.error == "slow" and (via := cause.symptom.via):
        speeds = [
            s.outcome.gbps[via] for s in cause.sightings if via in s.outcome.gbps and s.site == cause.site
        ]
        flags += ["--via", via, "--min-gbps", f"{SLOW_MARGIN * min(speeds):.3g}"] if speeds else []
    return Finding(
        verdict=cause.verdict,
        error=cause.error,
        devices=cause.devices,
        pairs=tuple(cause.pairs),
        summary=wording.summary(cause, {gpu.index: gpu for gpu in report.gpus}),
        replay=wording.replay(cause.witness, report.options, *flags),
        cure=_cure(remedies) if remedies else advice(ERRORS[cause.error].next_step),
        code=cause.symptom.code,
        via=tuple(via for via in wording.TRANSFERS if cause.vias.get(via)),
        stacks=tuple(sorted(stack for stack, shows in cause.stacks.items() if shows)),
        tries=cause.tries,
        failures=cause.failures,
        confirmed=cause.failures > 1 or cause.witness.extra_rank,
        smallest=cause.smallest,
        details=list(wording.details(cause, right)),
    )


def _cure(remedies: list[Remedy]) -> Cure:
    tried = [remedy for remedy in remedies if remedy.verified] or remedies
    return Cure("; or ".join(r.text for r in tried), tried[-1].devices, tried[-1].verified, tuple(remedies))


def _sites(finding: Finding) -> Sequence[Gpus]:
    return finding.pairs if len(finding.devices) > 1 and finding.pairs else [finding.devices]


def _covered(outcome: Outcome, known: list[Finding]) -> bool:
    """A failed start has its finding already, and so has a pair that NVSwitch should have joined."""
    refused = outcome.error in ("peer_unsupported", "illegal_access")
    return outcome.check == "start" or (refused and any(outcome.pair in finding.pairs for finding in known))
