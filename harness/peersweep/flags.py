"""The flags of a sweep, described once for the command line and for pytest."""

HELP = {
    "gpus": "Sweep the first N GPUs. Fewer than N visible is a fault.",
    "devices": "Sweep these GPUs, numbered as nvidia-smi numbers them: 4,5,6,7.",
    "checks": "Run only these checks: peer_mesh,ranks.",
    "stack": "cupy, numba or both.",
    "machine": "real, a preset or a machine file. auto is real unless the host shows no sign of NVIDIA.",
    "out": "Folder for the reports; {host} stands for the node. Default: a new one in peersweep-results.",
    "seed": "Seed of every payload. Default: random.",
    "repeat": "Run each case N times, to catch what comes and goes.",
    "size": "Bytes in a payload, as in 64MiB. Default: up to 256MiB, and 16KiB on a virtual machine.",
    "timeout": "Seconds without progress after which a case has hung. Default: 60; virtual, 10.",
    "deadline": "Seconds after which the run ends, with a report.",
    "budget": "Further cases that shrinking may run.",
    "no_provoke": "Skip deliberate illegal accesses, and peer_mesh.",
    "share": "Provoke and time even on GPUs where another program is computing.",
    "fail_fast": "Stop at the first confirmed fault, without shrinking it.",
    "fail_on": "fault, or limit to exit 1 on a limit too.",
    "baseline": "An earlier run's report. Exit 1 where this run is worse.",
    "isolate": "fault reuses a process until a case spoils it; case starts a fresh one each time.",
}
