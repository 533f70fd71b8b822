"""The closing lines of `explain --run`."""

import io
from collections.abc import Sequence

import pytest

from peersweep.errors import ErrorName
from peersweep.explain import read
from peersweep.explain.conclusion import conclude
from peersweep.model import Finding, Gpu, Outcome, Report, Stats, Verdict

ILLEGAL = "CUDA error: an illegal memory access was encountered"


def outcome(check: str, verdict: Verdict, devices: tuple[int, ...] = (4, 5)) -> Outcome:
    return Outcome(check=check, stack="cupy", devices=devices, verdict=verdict, error=None, seconds=0)


def finding(verdict: Verdict, error: ErrorName, code: int | None = None) -> Finding:
    return Finding(verdict=verdict, error=error, code=code, devices=(4, 5), summary="SUMMARY\x1b", replay="")


def closing(
    log: str,
    *cases: Outcome,
    findings: Sequence[Finding] = (),
    virtual: bool = False,
    complete: bool = True,
) -> str:
    """After a sweep in which every proposed check also passed on GPU 4 alone."""
    explanation = read(io.BytesIO(log.encode()))
    report = Report(
        virtual=virtual,
        verdict="pass",
        seed=0,
        complete=complete,
        gpus=[Gpu(index=index, uuid="", name="") for index in (4, 5)],
        onsets=[],
        findings=list(findings),
        cases=[*(outcome(check, "pass", (4,)) for check in explanation.checks), *cases],
        stats=Stats(),
    )
    return conclude(explanation, report)


def test_a_finding_with_the_same_error_explains_the_log() -> None:
    cases = outcome("wrong_device", "reproduced")
    assert closing(ILLEGAL, cases, findings=[finding("limit", "illegal_access")]) == (
        "The sweep explains the log's illegal_access (line 1):\n    SUMMARY"
    )


def test_a_demonstration_is_only_a_possible_cause() -> None:
    first, second = closing(ILLEGAL, outcome("offset_devices", "reproduced")).splitlines()
    assert first == "The log's illegal_access (line 1) did not show on these GPUs (4,5)."
    assert "possible cause" in second
    assert "offset_devices" in second


def test_another_error_explains_nothing() -> None:
    lines = closing("CUDA error: invalid argument", findings=[finding("fault", "other", 999)])
    assert "did not show" in lines
    assert "A different fault did show: SUMMARY" in lines


@pytest.mark.parametrize("case", [outcome("allreduce_direct", "skip"), outcome("narrow_as", "error")])
def test_a_check_that_gave_no_answer_is_named(case: Outcome) -> None:
    assert closing(ILLEGAL, case) == (
        f"The sweep could not tell about illegal_access (line 1): {case.check} did not run in full."
    )


def test_harmless_skips_leave_the_answer_standing() -> None:
    assert "did not show" in closing(ILLEGAL, outcome("narrow_as", "skip"), outcome("offset_devices", "skip"))


def test_an_interrupted_sweep_cannot_tell() -> None:
    assert "could not tell" in closing(ILLEGAL, complete=False)


def test_a_virtual_run_says_so_last() -> None:
    assert "virtual machine" in closing(ILLEGAL, virtual=True).splitlines()[-1]
