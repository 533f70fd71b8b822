"""What is wrong with a machine before any case runs: it will not start, or its NVLinks are not all there."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from peersweep.errors import ERRORS, CudaError, ErrorName, message_of, name_of
from peersweep.host import libraries
from peersweep.host.inventory import Inventory
from peersweep.model import Gpu, Gpus, Pair, Verdict
from peersweep.workers.worker import Hung


class Trouble(NamedTuple):
    verdict: Verdict
    error: ErrorName
    summary: str
    advice: str
    devices: Gpus = ()
    pairs: tuple[Pair, ...] = ()
    code: int | None = None
    unusable: Gpus = ()  # no case can run on these
    confirmed: bool = True


def of_the_driver(inventory: Inventory, selected: list[Gpu]) -> Iterator[Trouble]:
    everyone = tuple(gpu.index for gpu in selected)
    failure, toolkit = inventory.cuda_failure, libraries.toolkit()
    withheld = inventory.setting is not None and not re.match(r"\s*(\d|GPU-|MIG-)", inventory.setting)
    unreachable = inventory.on_the_bus and inventory.nvml_failure and not withheld
    if not (selected or unreachable):
        why = "none was found" if inventory.setting is None else f"CUDA_VISIBLE_DEVICES={inventory.setting!r}"
        advice = "Ask the scheduler or the container runtime for GPUs, or try --machine two-socket-8."
        yield Trouble("error", "other", f"No GPU was granted to this process: {why}.", advice)
    elif isinstance(failure, OSError):
        summary = "This host has NVIDIA GPUs, but the driver's library, libcuda.so.1, is out of reach."
        advice = "Start the container with its GPUs (docker run --gpus all), or install the driver."
        yield Trouble("fault", "gpu_lost", summary, advice, everyone, unusable=everyone)
    elif isinstance(failure, CudaError):
        error = name_of(failure.code)
        summary = f"CUDA will not start: {message_of(failure)} (error {failure.code})."
        yield Trouble("fault", error, summary, ERRORS[error].next_step, everyone, (), failure.code, everyone)
    elif failure or not selected:
        error = "hang" if isinstance(failure, Hung) else "crash" if failure else "gpu_lost"
        summary = f"CUDA will not start: {failure or 'it finds none of the GPUs on the bus'}."
        yield Trouble(
            "fault",
            error,
            summary,
            ERRORS["gpu_lost"].next_step,
            everyone,
            unusable=everyone,
            confirmed=not failure,
        )
    elif inventory.cuda_version // 1000 < toolkit:
        summary = f"The driver supports CUDA {inventory.host.cuda}, too old for the CUDA {toolkit} libraries."
        advice = "Upgrade the driver" + (
            ", or install peersweep's cu12 extra instead." if toolkit > 12 else "."
        )
        yield Trouble("error", "driver_mismatch", summary, advice, everyone, (), 35, everyone)
    elif blind := inventory.nvml_failure:
        summary = f"NVML failed ({blind.args[0]}), so links, other programs and lost GPUs are unknown."
        advice = "Check that nvidia-smi works. A container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        yield Trouble("error", "hang" if isinstance(blind, Hung) else "other", summary, advice)


def of_the_gpus(selected: list[Gpu]) -> Iterator[Trouble]:
    toolkit = libraries.toolkit()
    oldest = libraries.OLDEST_GPU.get(toolkit, (0, 0))
    for gpu in selected:
        one = (gpu.index,)
        if gpu.lost:
            summary = f"{gpu.label} is lost: the driver lists it, but cannot reach it."
            yield Trouble("fault", "gpu_lost", summary, ERRORS["gpu_lost"].next_step, one, unusable=one)
        elif gpu.compute_capability and gpu.compute_capability < oldest:
            capability = "{}.{}".format(*gpu.compute_capability)
            summary = f"{gpu.label} has compute capability {capability}, too old for CUDA {toolkit}."
            advice = (
                "Install peersweep's cu12 extra instead." if toolkit > 12 else "Leave it out with --devices."
            )
            yield Trouble("error", "driver_mismatch", summary, advice, one, unusable=one)


def switched(inventory: Inventory) -> list[Gpu]:
    """The GPUs of an NVSwitch machine, those whose links are all down included. MIG turns NVLink off."""
    models = {gpu.name for gpu in inventory.installed if gpu.nvswitch}
    return [gpu for gpu in inventory.installed if gpu.name in models and not gpu.mig and not gpu.lost]


def of_the_fabric(inventory: Inventory, selected: list[Gpu]) -> Iterator[Trouble]:
    siblings = switched(inventory)
    gpus = {gpu.index: gpu for gpu in selected if gpu in siblings}
    most = max((gpu.nvlinks or 0 for gpu in siblings), default=0)
    apart = [link.pair for link in inventory.links if not link.peer and gpus.keys() >= set(link.pair)]
    advice = ERRORS["link_error"].next_step
    for index, gpu in gpus.items():
        if (gpu.nvlinks or 0) < most:
            summary = f"{gpu.label} has {gpu.nvlinks or 0} active NVLinks, where its siblings have {most}."
            yield Trouble(
                "fault", "link_error", summary, advice, (index,), tuple(p for p in apart if index in p)
            )
            apart = [pair for pair in apart if index not in pair]
    if apart:
        a, b = min(apart)
        summary = f"{gpus[a].label} cannot peer with {gpus[b].label}, although NVSwitch joins every pair."
        yield Trouble("fault", "peer_unsupported", summary, advice, (min(a, b), max(a, b)), tuple(apart))
