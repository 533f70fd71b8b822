"""Finds what still works, and runs it before recommending it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations

from peersweep.checks import PAIR_CHECKS
from peersweep.diagnosis.causes import Cause
from peersweep.diagnosis.lab import Lab, OutOfBudget, moved
from peersweep.diagnosis.localise import patience
from peersweep.diagnosis.shrink import largest_avoiding
from peersweep.model import Case, Gpus, Outcome, Pair, Remedy, StackName

PEER_SLOTS = 8
PROOF_TRIES = 10  # for each of a good set's many cases, where a fault comes and goes
ROUNDS = 4  # a good set can turn out to hold a fault that the sweep had not reached

BadSets = set[frozenset[int]]


def bad_sets(cause: Cause) -> BadSets:
    return {frozenset(site + cause.company) for site in cause.sites}


@dataclass
class Pharmacy:
    lab: Lab
    gpus: Gpus  # those that can be used at all
    peers: frozenset[Pair]
    stacks: tuple[StackName, ...]
    selecting: Callable[[Gpus], str]  # the settings that show a program these GPUs alone
    faults: list[Cause]
    avoid: BadSets = field(default_factory=set)  # what every good set must leave out

    def __post_init__(self) -> None:
        self.avoid = self.avoid.union(*map(bad_sets, self.faults))

    def other_routes(self, cause: Cause) -> list[Remedy]:
        """Ways round a pair that keep every GPU which works alone."""
        with suppress(OutOfBudget):
            return self._other_routes(cause) if len(cause.witness.devices) > 1 else []
        return []

    def good_set(self, cause: Cause | None = None) -> Remedy | None:
        """The largest set that avoids every fault, and this cause too if it is a limit."""
        with suppress(OutOfBudget):
            if good := self._good_set(cause if cause and cause.verdict == "limit" else None):
                return Remedy(self.selecting(good), good, verified=True)
        return None

    def _run(self, *cases: Case) -> Outcome:
        tries = max((patience(fault) for fault in self.faults if fault.failures < fault.tries), default=1)
        return self.lab(
            cases, tries if len(cases) == 1 else min(tries, PROOF_TRIES), until_failure=True, hangs=False
        )

    def _works(self, *cases: Case) -> bool:
        return self._run(*cases).verdict == "pass"

    def _other_routes(self, cause: Cause) -> list[Remedy]:
        gpus = tuple(gpu for gpu in self.gpus if frozenset([gpu]) not in self.avoid)
        if len(gpus) < 2:
            return []
        where = f"on all {len(gpus)} GPUs" if gpus == self.gpus else f"with {self.selecting(gpus)}"
        nccl = partial(Case, check="allreduce_nccl", stack="cupy", devices=gpus)
        found = []
        if "cupy" in self.stacks:
            # NCCL's ring may miss a faulty pair today and cross it tomorrow: only a limit can rely on it.
            if cause.verdict == "limit" and not self.faults and self._works(nccl()):
                found.append(Remedy(f"NCCL in place of direct peer access, {where}", gpus, True))
            elif self._works(nccl(nccl_p2p=False)):
                found.append(Remedy(f"NCCL_P2P_DISABLE=1 {where}", gpus, True))
        if self._works(Case(check="allreduce_staged", stack=cause.witness.stack, devices=gpus)):
            found.append(Remedy(f"AllReduce staged through the host, {where}", gpus, True))
        return found

    def _good_set(self, limit: Cause | None) -> Gpus:
        avoid = set(self.avoid)
        if limit and limit.error == "too_many_peers" and not limit.site:
            return self._grown(limit)
        if limit:
            lacking = {frozenset(pair) for pair in permutations(self.gpus, 2) if pair not in self.peers}
            avoid |= bad_sets(limit) if limit.error == "too_many_peers" else lacking
        for _ in range(ROUNDS):
            if not (good := largest_avoiding(self.gpus, avoid)):
                break
            outcome = self._run(*self._proof(good, limit))
            if outcome.verdict == "pass":
                return good
            if outcome.verdict not in ("fault", "limit"):
                break
            avoid.add(frozenset(outcome.pair or outcome.devices))
        return ()

    def _proof(self, good: Gpus, limit: Cause | None) -> list[Case]:
        """Whatever failed, everywhere that it could in the set, and then an AllReduce over the whole set."""
        cases = []
        for cause in [*self.faults, *([limit] if limit else [])]:
            witness = cause.witness
            if witness.check in PAIR_CHECKS:
                pairs: list[Gpus] = [pair for pair in permutations(good, 2) if pair in self.peers]
                alone = [(gpu,) for gpu in good if witness.check != "peer_access"]
                cases += [moved(witness, site, good) for site in alone + pairs]
            elif witness.check.startswith(("allreduce_nccl", "peer_mesh")):
                cases.append(moved(witness, good, ()))
        direct = all(pair in self.peers for pair in permutations(good, 2))
        check = "allreduce_direct" if direct else "allreduce_staged"
        return list(dict.fromkeys([*cases, Case(check=check, stack=self.stacks[0], devices=good)]))

    def _grown(self, limit: Cause) -> Gpus:
        """Who else holds peer slots cannot be asked, so take GPUs one by one for as long as the check passes.

        Either GPU of the pair that failed may be the full one, so also try without each.
        """

        def might_fit(gpus: Gpus) -> bool:
            crowded = any(sum((a, b) in self.peers for b in gpus) > PEER_SLOTS for a in gpus)
            return not crowded and not any(bad.issubset(gpus) for bad in self.avoid)

        def grow(gpus: Iterable[int], fits: Callable[[Gpus], bool]) -> Gpus:
            taken: Gpus = ()
            for gpu in gpus:
                taken += (gpu,) if might_fit((*taken, gpu)) and fits((*taken, gpu)) else ()
            return taken

        def works(gpus: Gpus) -> bool:
            return self._works(moved(limit.witness, gpus, ()))

        best: Gpus = ()
        for without in (None, *(limit.symptom.pair or ())):
            candidates = [gpu for gpu in sorted(self.gpus) if gpu != without]
            hoped = grow(candidates, lambda gpus: True)
            if len(hoped) > len(best):
                best = max(best, hoped if works(hoped) else grow(candidates, works), key=len)
        return best
