"""What a sweep has learnt not to try again: a hang costs a timeout, and a 711 every worker."""

from peersweep.checks import PAIR_CHECKS
from peersweep.model import Case, Outcome
from peersweep.seen import Step
from peersweep.text import named


class DeadEnds:
    def __init__(self) -> None:
        self.paths: dict[Step, str] = {}  # a case skips when it comes to one of these, for this reason
        self._hung: list[Outcome] = []  # on one GPU, or in no transfer that can be named
        self._full: list[Outcome] = []

    def learn(self, outcome: Outcome) -> None:
        if outcome.error == "too_many_peers" and outcome.check == "peer_access":
            self._full.append(outcome)
        for hang in (symptom for symptom in outcome.symptoms if symptom.error == "hang"):
            if hang.pair and hang.pair[0] != hang.pair[1]:
                self.paths[Step(hang.pair, hang.via).path] = "GPU {} is known to hang on GPU {}".format(
                    *hang.pair
                )
            else:
                self._hung.append(outcome)

    def reason_to_skip(self, case: Case) -> str | None:
        for hung in self._hung:
            # A group's hang may be its own check's doing. One on a pair, or on a GPU, would hit any check.
            if set(hung.devices) <= set(case.devices) and hung.check in (case.check, *PAIR_CHECKS):
                return f"{hung.check} is known to hang on {named(hung.devices)}"
        needs_a_slot = case.check in PAIR_CHECKS and case.check != "peer_access"
        if needs_a_slot and any(full.devices == case.devices for full in self._full):
            return "no peer slot is left for this pair"
        return None
