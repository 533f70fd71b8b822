"""The search, with no process: a model of a machine answers its questions."""

import random
from itertools import combinations, permutations

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detection import ERRORS, KINDS, planted, random_machine, score
from peersweep.checks import PAIR_CHECKS
from peersweep.diagnosis.findings import diagnose
from peersweep.diagnosis.shrink import largest_avoiding, shrink
from peersweep.judge import Judge, combined
from peersweep.model import Case, Gpu, Link, Options, Report, Stats, Symptom
from peersweep.seen import Seen
from peersweep.virtual.spec import Fault, MachineFile

VIAS = {"narrow_as": ("read", "write"), "peer_add": ("read",), "peer_copy": ("copy",), "peer_ipc": ("ipc",)}


class Model:
    def __init__(self, machine, chance=None):
        self.machine, self.chance = machine, chance
        self.gpus = tuple(range(machine.gpus))
        self.peers = {pair for pair in permutations(self.gpus, 2) if machine.can_peer(*pair)}
        self.asked = 0

    def transfers(self, case):
        if case.check in PAIR_CHECKS:
            pair = case.devices[0], case.devices[-1]
            return [(pair, via) for via in VIAS[case.check] if case.via in (None, via)]
        own = [((gpu, gpu), via) for gpu in case.devices for via in ("write", "read")]
        if case.check == "peer_mesh":
            return own + [(pair, "read") for pair in permutations(case.devices, 2) if pair in self.peers]
        return own

    def hits(self, fault, pair, via, case):
        where = (
            fault.gpu in pair if fault.gpu is not None else pair[0] != pair[1] and fault.pair in (None, pair)
        )
        present = set(fault.with_gpus) <= {*case.devices, *case.with_gpus}
        return (
            where and via in fault.via and present and (fault.rate == 1 or self.chance.random() < fault.rate)
        )

    def attempt(self, case):
        seen = Seen()
        for pair, via in self.transfers(case):
            if hit := next((f for f in self.machine.faults if self.hits(f, pair, via, case)), None):
                seen.symptoms.append(Symptom(ERRORS.get(hit.kind, hit.kind), "planted", None, pair, via))
                if seen.symptoms[-1].error != "wrong_data":
                    break
            else:
                seen.right.append(via)
        return Judge()(case, seen, 0)

    def __call__(self, cases, tries, *, until_failure, hangs):
        self.asked += 1
        for case in cases:
            outcomes = [self.attempt(case) for _ in range(tries if self.chance else 1)]
            outcome = combined(outcomes)
            if outcome.verdict != "pass":
                break
        return outcome

    def findings(self, extra=()):
        def touched(site):
            return len(site) == 1 or any(
                f.gpu in site or f.pair == site or (f.gpu, f.pair) == (None, None)
                for f in self.machine.faults
            )

        # Passes on untouched pairs tell the search nothing, and would take most of the time.
        sites = filter(touched, [*((gpu,) for gpu in self.gpus), *sorted(self.peers)])
        cases = [
            Case(
                check=check,
                stack="cupy",
                devices=site,
                with_gpus=tuple(g for g in self.gpus if g not in site),
            )
            for site in sites
            for check in ("narrow_as", "peer_copy", "peer_ipc")
        ] + [Case(check="peer_mesh", stack="cupy", devices=self.gpus)]
        gpus = [Gpu(index=gpu, uuid="", name="") for gpu in self.gpus]
        report = Report(
            virtual=True, verdict="error", seed=0, options=Options(stacks=("cupy",)), gpus=gpus, onsets=[],
            findings=[], links=[Link(pair=pair, peer=True) for pair in self.peers], stats=Stats(),
            cases=[*map(self.attempt, cases), *extra],
        )  # fmt: skip
        return diagnose(report, self, self.gpus, gpus)


@settings(max_examples=2000, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_every_planted_fault_is_found_exactly_and_nothing_else(seed):
    machine = random_machine(random.Random(seed), kinds=KINDS)
    model = Model(machine)
    findings = model.findings()
    assert score(machine, findings) == (set(), set())
    for finding in findings:
        assert finding.smallest
        if good := finding.cure.devices:
            left = [Case(check="peer_mesh", stack="cupy", devices=good)]
            assert model(left, 1, until_failure=True, hangs=False).verdict == "pass"
            assert not set(finding.devices) <= set(good)


@pytest.mark.parametrize("seed", [12, 13, 16, 19])
def test_a_few_small_ones_through_the_whole_product(sweep, seed):
    machine = random_machine(random.Random(seed), 5, ("zeros", "bitflip", "slow", "lost", "busy"))
    assert planted(machine)
    report = sweep(msgspec.to_builtins(machine), stack="cupy")
    assert score(machine, report.findings) == (set(), set())


def with_fault(**fault):
    return MachineFile(format=1, name="", gpus=6, faults=(Fault(kind="zeros", **fault),))


@pytest.mark.parametrize("seed", range(20))
def test_a_gpu_that_fails_now_and_then_is_not_taken_for_its_links(seed):
    findings = Model(with_fault(gpu=4, rate=0.25), random.Random(seed)).findings()
    assert [finding.devices for finding in findings] == [(4,)]
    assert findings[0].cure.devices == (0, 1, 2, 3, 5)


def test_a_fault_seen_once_is_still_reported():
    case = Case(check="peer_add", stack="cupy", devices=(1, 2), with_gpus=(0, 3, 4, 5))
    once = Model(with_fault(pair=(1, 2))).attempt(case)
    [finding] = Model(with_fault(pair=(1, 2), rate=0), random.Random(0)).findings([once])
    assert (finding.verdict, finding.devices, finding.failures, finding.tries) == ("fault", (1, 2), 1, 34)
    assert (finding.confirmed, finding.smallest) == (False, False)
    assert "It was seen once, and did not come back." in finding.details


def test_a_cure_that_does_not_pass_is_never_called_verified():
    model = Model(with_fault(pair=(1, 2)))
    attempt = model.attempt
    broken = Seen(symptoms=[Symptom("gpu_busy", "taken")])
    model.attempt = lambda case: Judge()(case, broken, 0) if "allreduce" in case.check else attempt(case)
    [finding] = model.findings()
    assert not finding.cure.verified
    assert not any(remedy.verified for remedy in finding.cure.remedies)


subsets = st.lists(st.frozensets(st.integers(0, 7), min_size=1, max_size=3), max_size=10)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(subsets)
def test_the_largest_good_set_agrees_with_brute_force(bad):
    everything = (gpus for size in range(8, -1, -1) for gpus in combinations(range(8), size))
    assert largest_avoiding(tuple(range(8)), bad) == next(
        g for g in everything if not any(b <= set(g) for b in bad)
    )


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_no_gpu_can_be_taken_from_what_shrinking_leaves_even_where_failure_is_not_monotonic(seed):
    def fails(gpus):
        return len(gpus) == 8 or random.Random(f"{seed}{gpus}").random() < 0.3

    *_, smallest = tuple(range(8)), *shrink(tuple(range(8)), fails)
    assert fails(smallest)
    assert not any(map(fails, combinations(smallest, len(smallest) - 1) if smallest else ()))


def test_72_gpus_in_two_islands():
    apart = [frozenset((a, b)) for a in range(30) for b in range(30, 72)]
    assert largest_avoiding(tuple(range(72)), apart) == tuple(range(30, 72))
