"""`make detection`: sweep seeded random machines with the whole product, and score what it finds.

python tests/detection.py [MACHINES [FIRST_SEED]]
"""

import random
import sys
import tempfile
from itertools import permutations
from pathlib import Path

import msgspec

from peersweep.model import Report
from peersweep.virtual.spec import Fault, MachineFile
from sweeps import machine_file, peersweep

VIAS = ("read", "write", "copy", "ipc")
ERRORS = {"zeros": "wrong_data", "bitflip": "wrong_data", "lost": "gpu_lost", "busy": "gpu_busy"}
KINDS = ("zeros", "bitflip", "illegal_access", "hang", "crash")


def random_machine(chance: random.Random, most_gpus: int = 16, kinds=(*KINDS, "slow", "lost", "busy")):
    """Random islands, and up to three faults that share no GPU."""
    count = chance.randint(2, most_gpus)
    shuffled = chance.sample(range(count), count)
    cuts = sorted(chance.sample(range(1, count), min(count - 1, chance.randint(0, 2))))
    islands = [tuple(sorted(shuffled[a:b])) for a, b in zip([0, *cuts], [*cuts, count], strict=True)]
    islands += [tuple(chance.sample(range(count), 2)) for _ in range(chance.randint(0, 2))]

    free, faults = chance.sample(range(count), count), []
    for _ in range(chance.randint(0, 3)):
        if len(free) < 2:
            break
        kind, keys = chance.choice(kinds), {}
        place = "gpu" if kind in ("lost", "busy") else chance.choice(["pair"] * 5 + ["gpu"] * 2 + ["all"])
        if place == "all" and not faults and kind != "slow":
            free = []
        elif place == "gpu":
            keys["gpu"] = free.pop()
        else:
            keys["pair"] = free.pop(), free.pop()
        if kind not in ("lost", "busy"):
            keys["via"] = tuple(chance.sample(VIAS, chance.randint(1, 4)))
            if kind != "slow" and chance.random() < 0.3:
                pool = free or (chance.sample(range(count), 1) if len(keys) == 1 else [])
                keys |= {
                    "via": ("read",),
                    "with_gpus": tuple(pool.pop() for _ in pool[: chance.randint(1, 2)]),
                }
        faults.append(Fault(kind=kind, **keys))
    return MachineFile(format=1, name="random", gpus=count, islands=tuple(islands), faults=tuple(faults))


def planted(machine: MachineFile) -> set:
    """(error, smallest set, pairs) for each fault that can be exercised. A bad GPU's pairs are None."""
    gone = {fault.gpu for fault in machine.faults if fault.kind in ("lost", "busy")}
    usable = [gpu for gpu in range(machine.gpus) if gpu not in gone]
    expected = set()
    for fault in machine.faults:
        error = ERRORS.get(fault.kind, fault.kind)
        if fault.kind == "slow" and fault.via == ("ipc",):
            continue  # no check times IPC
        if fault.gpu is not None:
            if fault.kind != "slow" or len(usable) > 1:  # a GPU is slow only beside another
                expected.add((error, tuple(sorted({fault.gpu, *fault.with_gpus})), None))
            continue
        pairs = [
            pair for pair in permutations(usable, 2) if machine.can_peer(*pair) and fault.pair in (None, pair)
        ]
        for group in _joined(pairs):
            sets = (tuple(sorted({*pair, *fault.with_gpus})) for pair in group)
            expected.add((error, min(sets, key=lambda gpus: (len(gpus), gpus)), tuple(sorted(group))))
    return expected


def _joined(pairs):
    groups = []
    for pair in pairs:
        touching = [group for group in groups if any(set(pair) & set(other) for other in group)]
        groups = [group for group in groups if group not in touching]
        groups.append([pair, *(other for group in touching for other in group)])
    return groups


def score(machine: MachineFile, findings) -> tuple[set, set]:
    """What was planted but not found exactly, and what was found but not planted."""
    expected = planted(machine)
    bad_gpus = {(error, devices) for error, devices, pairs in expected if pairs is None}
    found = [
        (f.error, f.devices, None if (f.error, f.devices) in bad_gpus else tuple(f.pairs))
        for f in findings
        if f.verdict != "limit"
    ]
    twice = {finding for finding in found if found.count(finding) > 1}
    return expected - set(found), set(found) - expected | twice


def main(machines: int = 30, first_seed: int = 0) -> int:
    total = missed = accused = 0
    for seed in range(first_seed, first_seed + machines):
        machine = random_machine(random.Random(seed))
        with tempfile.TemporaryDirectory() as folder:
            file = machine_file(Path(folder), **msgspec.to_builtins(machine))
            done = peersweep(
                "sweep", "--machine", file, "--out", folder, "--json", "--timeout", 3, seconds=3000
            )
        report = msgspec.json.decode(done.stdout, type=Report)
        misses, accusations = score(machine, report.findings)
        total, missed, accused = (
            total + len(planted(machine)),
            missed + len(misses),
            accused + len(accusations),
        )
        result = f"MISSED {misses}, ACCUSED {accusations}" if misses or accusations else "right"
        kinds = ", ".join(fault.kind for fault in machine.faults) or "healthy"
        print(
            f"seed {seed}: {machine.gpus} GPUs, {kinds}, {report.stats.seconds:.0f} s: {result}", flush=True
        )
    print(
        f"{total - missed} of {total} faults found exactly on {machines} machines; {accused} false findings"
    )
    return int(bool(missed or accused))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
