"""A report's conclusions, from its cases."""

from msgspec.structs import replace

from peersweep.diagnosis import evidence
from peersweep.diagnosis.findings import diagnose
from peersweep.judge import onsets, verdict_of
from peersweep.model import Finding, Report


def with_findings(report: Report, findings: list[Finding]) -> Report:
    for finding in findings:
        evidence.attach(finding, report)
    report = replace(report, onsets=onsets(report.cases), findings=findings)
    return replace(report, verdict=verdict_of(report))


def from_cases(report: Report) -> Report:
    """For a run that was killed, and so left only its journal."""
    return with_findings(report, diagnose(report))
