"""Machine files from real machines: `machine import` and `machine record`."""

import re
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any, BinaryIO

from peersweep.errors import UsageError
from peersweep.model import Gpu, Host, Link
from peersweep.virtual.spec import LINK_LABEL
from peersweep.virtual.topology_paste import matrices
from peersweep.virtual.topology_peers import the_one, weigh
from peersweep.virtual.topology_toml import islands, render

MAX_PASTE_BYTES = 2 << 20

_NVSWITCH = "More than four GPUs with the same NV# on every pair are taken for an NVSwitch machine."
_DEFAULT = "Not known, so the default stands."


def imported(stream: BinaryIO) -> tuple[str, list[str]]:
    """A machine file from pasted `nvidia-smi topo` output, and warnings."""
    paste = stream.read(MAX_PASTE_BYTES + 1)
    if len(paste) > MAX_PASTE_BYTES:
        raise UsageError(
            f"the input is over the limit of {MAX_PASTE_BYTES >> 20} MiB: paste only the topology"
        )
    found = matrices(paste.decode(errors="replace"))
    if not found:
        raise UsageError("found no matrix with rows such as `GPU0 X PIX`: paste all of `nvidia-smi topo -m`")
    gpus = found[0].gpus
    if other := next((matrix for matrix in found if matrix.gpus != gpus), None):
        raise UsageError(
            f"the matrices on lines {found[0].line} and {other.line} list different GPUs "
            f"({len(gpus)} and {len(other.gpus)}): paste one machine's output"
        )

    links = the_one([matrix for matrix in found if not matrix.is_p2p])
    pairs, guess, warnings = weigh(found, links)
    if gpus != list(range(len(gpus))):
        warnings.append(f"GPUs {','.join(map(str, gpus))} are numbered from 0 in the machine file")
    nvswitch = links is not None and _looks_like_nvswitch(len(gpus), links.labels)
    keys = {
        "name": f"imported-{len(gpus)}",
        "description": "From pasted nvidia-smi topo output",
        "origin": "imported",
        "gpus": len(gpus),
        "model": None,
        "islands": islands(len(gpus), pairs),
        "peer_limit": 0 if nvswitch else 8,
        "links": links and [" ".join(row) for row in links.cells],
    }
    guesses = {
        "model": "A topology names no model, memory size, PCIe speed or driver: the defaults stand.",
        "islands": guess if len(gpus) > 1 else None,
        "peer_limit": _NVSWITCH if nvswitch else "Nothing here shows an NVSwitch, and without one it is 8.",
        "links": None if links else "Without `nvidia-smi topo -m`, link types follow the islands.",
    }
    return render(keys, {key: why for key, why in guesses.items() if why}), warnings


def recorded(gpus: list[Gpu], links: list[Link], host: Host) -> str:
    """A machine file from an inventory. It is meant to be sent, so it holds no UUID, bus id or host name."""
    if not gpus:
        raise UsageError("there is no GPU to record")
    count = len(gpus)
    position = {gpu.index: at for at, gpu in enumerate(gpus)}
    by_pair = {(position[link.pair[0]], position[link.pair[1]]): link for link in links}
    known = {pair: link.label for pair, link in by_pair.items() if LINK_LABEL.fullmatch(link.label)}
    rows = [["X"] * count for _ in gpus]
    for a, b in permutations(range(count), 2):
        rows[a][b] = known.get((a, b), "PHB" if by_pair[a, b].peer else "SYS")

    # The file has one value of these for all GPUs.
    shared: dict[str, set[Any]] = {
        "compute_capability": {gpu.compute_capability for gpu in gpus if gpu.compute_capability},
        "memory_gib": {round(gpu.memory / 2**30, 2) for gpu in gpus if gpu.memory},
        "pcie_generation": {gpu.pcie_generation for gpu in gpus} & {1, 2, 3, 4, 5, 6},
        "pcie_width": {gpu.pcie_width for gpu in gpus} & {1, 2, 4, 8, 16},
        "driver": {_ascii(host.driver)} if host.driver else set(),
        "cuda": {host.cuda} if host.cuda else set(),
    }
    models = [_ascii(gpu.name) for gpu in gpus]
    nvswitch = any(gpu.nvswitch for gpu in gpus)
    looks_so = _looks_like_nvswitch(count, {link.label for link in links})
    keys = {
        "name": f"recorded-{count}",
        "description": "Recorded through NVML",
        "origin": "recorded",
        "gpus": count,
        "model": models if len(set(models)) > 1 else models[0],
        **{key: min(values, default=None) for key, values in shared.items()},
        "islands": islands(count, {pair for pair, link in by_pair.items() if link.peer}),
        "peer_limit": 0 if nvswitch or looks_so else 8,
        "links": [" ".join(row) for row in rows],
    }
    guesses = {
        key: "The GPUs differ: this is the least." if values else _DEFAULT
        for key, values in shared.items()
        if len(values) != 1
    }
    if looks_so and not nvswitch:
        guesses["peer_limit"] = _NVSWITCH
    if len(known) < len(by_pair):
        guesses["links"] = "Where NVML gave no path, it is PHB for a pair that can peer and SYS otherwise."
    if any(gpu.lost for gpu in gpus):
        guesses["islands"] = "A lost GPU cannot say which peers it had."
    return render(keys, guesses, _exceptions(gpus))


def _looks_like_nvswitch(gpus: int, labels: set[str]) -> bool:
    """Up to four GPUs can be wired to each other directly."""
    return gpus > 4 and len(labels) == 1 and min(labels).startswith("NV")


def _exceptions(gpus: list[Gpu]) -> Iterator[tuple[str, Mapping[str, object]]]:
    for at, gpu in enumerate(gpus):
        if gpu.mig or gpu.compute_mode in ("exclusive", "prohibited"):
            yield "gpu", {"index": at, "mig": gpu.mig, "compute_mode": gpu.compute_mode or "default"}
        if gpu.lost:
            yield "faults", {"kind": "lost", "gpu": at}


def _ascii(name: str) -> str:
    """What fits NVML's buffers on the virtual side."""
    return re.sub(r"[^ -~]", "?", name)[:63] or "?"
