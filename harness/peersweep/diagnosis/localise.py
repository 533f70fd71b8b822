"""Tells a bad GPU from a bad pair, one kind of transfer from another, and the machine from a library."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from peersweep.checks import PAIR_CHECKS
from peersweep.diagnosis.causes import Cause, Sighting, alike, sightings_in
from peersweep.diagnosis.lab import Lab, OutOfBudget, moved, smallness
from peersweep.diagnosis.shrink import shrink
from peersweep.model import Case, Outcome, StackName, Via

CHECK_FOR: dict[Via | None, str] = {
    "read": "narrow_as", "write": "narrow_as", "copy": "peer_copy", "staged": "peer_copy", "ipc": "peer_ipc",
    None: "peer_access",
}  # fmt: skip
DIRECT: tuple[Via, ...] = ("read", "write", "copy", "ipc")

FIRST_TRIES, MORE_TRIES, MOST_TRIES = 3, 30, 100
GROUP = 3  # sorts after a site of one GPU or two
HIGHEST_RATE = 0.3  # a fault that failed every try may still be rare in a case that moves less data
MISS = 0.001  # the accepted chance that a fault stays hidden through all of a case's tries


def localise(outcomes: Iterable[Outcome], lab: Lab, stacks: tuple[StackName, ...]) -> list[Cause]:
    """Every failure's cause, each shrunk as far as the lab allows."""
    outcomes = list(outcomes)
    controlled = {o.devices[0] for o in outcomes if o.check in PAIR_CHECKS and o.count == 1 and o.right}
    left = sightings_in(outcomes)
    causes = []
    while left:
        # Single GPUs come first and groups last, since each may account for those after it.
        size = min(len(sighting.site) or GROUP for sighting in left)
        cause = Cause.of(alike([sighting for sighting in left if (len(sighting.site) or GROUP) == size])[0])
        if cause.verdict != "error" and not cause.witness.extra_rank:
            try:
                Inquiry(cause, lab).run(controlled, stacks)
            except OutOfBudget as reason:
                cause.cut_short = str(reason)
        # What turned out to be a bad GPU, or a smaller group, keeps only the sightings that it explains.
        kept = set(map(id, cause.sightings)) if len(cause.site) != 1 and size != GROUP else set()
        kept |= {id(sighting) for sighting in left if cause.explains(sighting)}
        cause.sightings = [sighting for sighting in left if id(sighting) in kept]
        cause.stacks |= {sighting.outcome.stack: True for sighting in cause.sightings}
        left = [sighting for sighting in left if id(sighting) not in kept]
        causes.append(cause)
    return causes


def patience(cause: Cause) -> int:
    """How many tries in a row must pass before a case is believed free of this cause."""
    if cause.verdict != "fault" or cause.error == "slow":
        return 1
    rate = min(cause.failures / cause.tries, HIGHEST_RATE)
    return min(MOST_TRIES, math.ceil(math.log(MISS) / math.log(1 - rate)))


class Inquiry:
    """Sharpens one cause, step by step, so that running out of budget loses only the steps not taken."""

    def __init__(self, cause: Cause, lab: Lab) -> None:
        self.cause = cause
        self._lab = lab

    def run(self, controlled: set[int], stacks: tuple[StackName, ...]) -> None:
        cause = self.cause
        if cause.verdict == "limit" and cause.error != "too_many_peers":
            cause.smallest = self._adopt(moved(cause.witness, min(cause.pairs, key=sorted), ()))
            return
        if cause.verdict == "fault":
            self._to_pair_check()
            if not self._comes_back():
                return
        if len(cause.site) == 2 and cause.verdict == "fault":
            self._try_each_gpu_alone(controlled)
        if cause.site:
            self._shrink_company()
        else:
            for _ in shrink(
                cause.witness.devices, lambda gpus: self._adopt(replace(cause.witness, devices=gpus))
            ):
                pass
        cause.smallest = True
        if cause.verdict == "fault":
            self._vary(stacks)

    def _run(self, case: Case, tries: int, until_failure: bool = True) -> Outcome:
        return self._lab([case], tries, until_failure=until_failure, hangs=self.cause.error == "hang")

    def _showing(self, case: Case) -> Sighting | None:
        cause = self.cause
        outcome = self._run(case, patience(cause)) if case.devices else None
        if outcome and outcome.verdict == cause.verdict:
            return next((Sighting(outcome, s) for s in outcome.symptoms if s.error == cause.error), None)
        return None

    def _adopt(self, case: Case) -> bool:
        """Take the case for the witness, if it shows the cause."""
        if sighting := self._showing(case):
            self.cause.witness, self.cause.symptom = case, sighting.symptom
        return sighting is not None

    def _to_pair_check(self) -> None:
        """A group's failure at one site is tried as that site's own check, with the rest for company."""
        witness, symptom = self.cause.witness, self.cause.symptom
        site = tuple(dict.fromkeys(symptom.pair or witness.devices))
        if witness.check not in PAIR_CHECKS and (symptom.pair or len(site) == 1):
            check = CHECK_FOR[symptom.via] if len(site) == 2 else "narrow_as"
            self._adopt(moved(Case(check=check, stack=witness.stack, devices=site), site, witness.devices))

    def _comes_back(self) -> bool:
        """Measure how often the witness fails in a fresh process."""
        cause, again = self.cause, 0
        for tries in (1,) if cause.error == "slow" else (FIRST_TRIES, MORE_TRIES):
            outcome = self._run(cause.witness, tries, until_failure=False)
            failures = outcome.failures if outcome.verdict == "fault" else 0
            cause.tries, cause.failures, again = (
                cause.tries + outcome.tries,
                cause.failures + failures,
                again + failures,
            )
            if cause.failures == cause.tries:
                break
        return again > 0

    def _try_each_gpu_alone(self, controlled: set[int]) -> None:
        """A control that passed once may have been lucky: a GPU in every failing pair gets more tries."""
        cause, witness = self.cause, self.cause.witness
        if witness.check == "peer_access" or cause.error == "slow":
            return
        involved = {gpu for pair in cause.pairs for gpu in pair}
        common = involved.intersection(*cause.pairs)
        for gpu in sorted(common | involved - controlled):
            if self._adopt(moved(witness, (gpu,), witness.devices + witness.with_gpus)):
                return
        controlled |= involved
        cause.right_alone = True

    def _shrink_company(self) -> None:
        cause = self.cause
        everyone = cause.witness.devices + cause.witness.with_gpus
        self._drop_company()
        if len(cause.site) == 1:
            return
        # The GPU that must be in use may be one of the first pair's own: the last pair will tell.
        first, pairs = cause.witness, sorted(cause.pairs, key=sorted)
        if not cause.company and set(pairs[-1]) != set(first.devices):
            last = moved(first, pairs[-1], ())
            if not self._showing(last) and self._adopt(moved(first, pairs[-1], everyone)):
                self._drop_company()
        known = min(first, cause.witness, key=smallness)
        for case in sorted((moved(first, pair, cause.company) for pair in pairs), key=smallness):
            if smallness(case) >= smallness(known) or self._adopt(case):
                break
        if smallness(known) < smallness(cause.witness):
            self._adopt(known)

    def _drop_company(self) -> None:
        cause = self.cause
        for _ in shrink(
            cause.witness.with_gpus, lambda gpus: self._adopt(replace(cause.witness, with_gpus=gpus))
        ):
            pass
        cause.company = cause.witness.with_gpus

    def _vary(self, stacks: tuple[StackName, ...]) -> None:
        cause, witness = self.cause, self.cause.witness
        if cause.site and cause.symptom.via and cause.error != "slow":
            for via in (via for via in DIRECT if via not in cause.vias):
                outcome = self._run(replace(witness, check=CHECK_FOR[via], via=via), patience(cause))
                if outcome.verdict == "pass" or outcome.error == cause.error:
                    cause.vias[via] = outcome.verdict != "pass"
        for stack in (stack for stack in stacks if stack not in cause.stacks):
            if witness.check != "allreduce_nccl":
                cause.stacks[stack] = self._showing(replace(witness, stack=stack)) is not None
