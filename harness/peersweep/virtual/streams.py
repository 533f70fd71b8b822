"""The default stream of each GPU. Work runs only when something waits for it, so a missing wait shows."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from peersweep.virtual.hardware import Gpu
from peersweep.virtual.status import Refused


@dataclass(eq=False)
class Work:
    gpu: Gpu  # the one that does it
    streams: set[Gpu]  # it follows all earlier work on these, and precedes all later work
    run: Callable[[], float]  # returns the modelled seconds
    queued: float  # on the modelled clock
    ended: float | None = None


class Streams:
    def __init__(self, on_fault: Callable[[Gpu], None]) -> None:
        self._on_fault = on_fault
        self._pending: list[Work] = []
        self._clocks: defaultdict[Gpu, float] = defaultdict(float)
        self._now = 0.0  # the host's clock, which moves only while it waits
        self._error: int | None = None

    def check(self) -> None:
        """An illegal access is sticky. CUDA then promises nothing of the other GPUs, so they fail too."""
        if self._error is not None:
            raise Refused(self._error)

    def queue(self, gpu: Gpu, run: Callable[[], float], *others: Gpu) -> Work:
        work = Work(gpu, {gpu, *others}, run, self._now)
        self._pending.append(work)
        return work

    def wait(self, gpu: Gpu) -> None:
        self.wait_for(self.queue(gpu, lambda: 0))

    def wait_for(self, last: Work) -> None:
        """Run this work and all that it follows, but nothing else."""
        self.check()
        if last.ended is not None:
            return
        streams, due = set(last.streams), []
        for work in reversed(self._pending[: self._pending.index(last) + 1]):
            if work.streams & streams:
                streams |= work.streams
                due.append(work)
        for work in reversed(due):
            self._pending.remove(work)
            self._run(work)

    def _run(self, work: Work) -> None:
        try:
            work.ended = max(work.queued, *(self._clocks[gpu] for gpu in work.streams)) + work.run()
        except Refused as refusal:
            self._error = refusal.code
            self._on_fault(work.gpu)
            raise
        self._clocks.update(dict.fromkeys(work.streams, work.ended))
        self._now = max(self._now, work.ended)
