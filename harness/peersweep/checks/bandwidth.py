"""GB/s by copy engine, kernel read and kernel write, and latency, measured as nvbandwidth measures them."""

from statistics import median

import peersweep_kernels as kernels
from peersweep.checks import Check, in_pair_worker
from peersweep.model import Via
from peersweep.rig import WORD, Rig
from peersweep.seen import Step

PING_WORDS = 4
QUEUEING_NS = 100_000  # more than Python takes to queue one transfer


def run(rig: Rig) -> None:
    rig.enable(*rig.pair)
    timing = rig.order.timing
    for via in rig.vias("copy", "read", "write"):
        if seconds := time_one(rig, via, rig.count, timing.transfers):
            rig.seen.gbps[via] = float(f"{rig.count * WORD / seconds / 1e9:.4g}")
    if rig.vias("copy") and (seconds := time_one(rig, "copy", PING_WORDS, timing.pings)):
        rig.seen.latency_us = round(seconds * 1e6, 2)


def time_one(rig: Rig, via: Via, count: int, transfers: int) -> float | None:
    """The median seconds for one transfer, or None if the data of any sample was wrong."""
    a, b = rig.pair
    source_gpu, target_gpu = (b, a) if via == "read" else (a, b)
    move = rig.copy if via == "copy" else rig.copy_by_kernel
    source = rig.filled(source_gpu, "source", count)
    target = rig.poisoned(target_gpu, "target", count).holding(source)

    def enqueue(times: int) -> None:
        for _ in range(times):
            move(target, source)

    with rig.step(a, b, via):
        enqueue(rig.order.timing.warm_ups)
    samples = []
    for _ in range(rig.order.timing.samples):
        rig.poisoned(target_gpu, "target", count)
        with rig.step(a, b, via):
            rig.stack.launch(kernels.hold(QUEUEING_NS * (transfers + 10)))
            samples.append(rig.stack.time(lambda: enqueue(transfers)) / transfers)
        if not rig.verify(target, Step((a, b), via)):
            return None
    return median(samples)


CHECK = Check(
    conduct=in_pair_worker(run),
    kind="pair",
    order=15,
    vias=("copy", "read", "write"),
    timed=True,
    intrusive=True,
)
