"""`pytest harness/`: the sweep's cases, the sweep's verdicts."""

import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest

from peersweep.report import store
from sweeps import ROOT, machine_file, onsets, verdicts
from test_presets import EXPECTED, with_extra_rank


def suite(tmp_path, *args):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "harness/",
        "-p",
        "no:cacheprovider",
        f"--out={tmp_path / 'suite'}",
    ]
    command += [f"--junitxml={tmp_path / 'items.xml'}", *args]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)


def test_xdist_gives_the_verdicts_of_a_sweep(sweep, tmp_path):
    faults = [{"kind": "hang", "pair": [1, 0], "via": ["write"]}, {"kind": "slow", "pair": [2, 3]}]
    machine = machine_file(tmp_path, gpus=4, islands=[[0, 1], [2, 3]], faults=faults)
    done = suite(tmp_path, "-n4", "--machine", machine, "--case-timeout=3", "--budget=1", "--stack=cupy")
    report = store.load(tmp_path / "suite")
    assert done.returncode == 1
    assert verdicts(report) == verdicts(sweep(machine, timeout=3, budget=1, stack="cupy"))
    assert "GPU 1 (1b:00) hangs when writing to GPU 0" in done.stdout

    tally = Counter(case.verdict for case in report.cases)
    items = ElementTree.parse(tmp_path / "items.xml").iter("testcase")
    assert Counter(item[0].get("type", item[0].tag) if len(item) else "passed" for item in items) == {
        "passed": tally["pass"] + tally["reproduced"] + 1,  # and the machine starts
        "failure": tally["fault"],
        "pytest.xfail": tally["limit"],
        "pytest.skip": tally["skip"],
    }


def test_ids_select_well_and_the_summary_needs_no_xdist(tmp_path):
    done = suite(tmp_path, "--gpus=10", "--stack=numba", "--budget=1", "-v", "-k", "peer_mesh and gpus10")
    assert done.returncode == 0
    assert "test_group[peer_mesh-gpus10-numba] XFAIL" in done.stdout
    assert len(store.load(tmp_path / "suite").cases) == 1
    assert "Peer mapping runs out at 10 GPUs: GPU 0 cannot map GPU 9" in done.stdout


def test_a_machine_that_will_not_start_fails_even_with_every_item_deselected(tmp_path):
    done = suite(tmp_path, "--machine", machine_file(tmp_path, gpus=2, init_error=802), "-k", "peer_mesh")
    assert done.returncode != 0
    assert "CUDA will not start" in done.stdout


def test_bad_usage(tmp_path):
    done = suite(tmp_path, "-n", "auto", "--checks", "peer_mash")
    assert (done.returncode, done.stderr.strip()) == (
        2,
        "peersweep: unknown check 'peer_mash': did you mean peer_mesh?",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_presets(tmp_path, name):
    assert suite(tmp_path, "-n", "auto", "--machine", name).returncode == 0
    assert onsets(store.load(tmp_path / "suite")) == with_extra_rank(name)
