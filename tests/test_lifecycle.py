"""However a run ends, it leaves a report, no child and no lease. And runs take turns."""

import os
import signal
import subprocess

import pytest

from peersweep.report import store
from sweeps import PEERSWEEP, machine_file, marked, verdicts, wait_until

HANGS = {"gpus": 2, "faults": [{"kind": "hang", "pair": [1, 0]}]}


@pytest.fixture
def start(tmp_path):
    started = []

    def start(machine, out, *flags):
        command = [
            *PEERSWEEP,
            "sweep",
            "--machine",
            machine,
            "--out",
            tmp_path / out,
            "--stack",
            "cupy",
            *flags,
        ]
        environment = os.environ | {"MARK": f"{tmp_path}-{out}"}
        with (tmp_path / f"{out}.log").open("w") as log:
            started.append(
                subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
            )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def reached_the_hang(folder):
    journal = folder / "cases.jsonl"
    return journal.exists() and '"peer_access","stack":"cupy","devices":[1,0]' in journal.read_text()


def test_ctrl_c(start, tmp_path):
    process = start(machine_file(tmp_path, **HANGS), "out", "--timeout", "1000")
    wait_until(lambda: reached_the_hang(tmp_path / "out"))
    assert len(marked(f"MARK={tmp_path}-out")) > 3
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(100) == 130
    assert marked(f"MARK={tmp_path}-out") == []
    report = store.load(tmp_path / "out")
    assert (report.complete, report.stopped, report.verdict) == (False, "interrupted", "error")
    assert {case.verdict for case in report.cases} == {"pass"}
    assert "Traceback" not in (tmp_path / "out.log").read_text()


def test_kill_9_and_a_second_run_that_waits(start, sweep, tmp_path):
    machine = machine_file(tmp_path, **HANGS)
    first = start(machine, "first", "--timeout", "1000")
    wait_until(lambda: reached_the_hang(tmp_path / "first"))
    second = start(machine, "second", "--checks", "peer_access,peer_mesh", "--devices", "1")
    wait_until(lambda: f"run (process {first.pid})" in (tmp_path / "second.log").read_text())
    assert second.poll() is None

    first.kill()
    wait_until(lambda: not marked(f"MARK={tmp_path}-first"))
    assert second.wait(200) == 0
    killed = store.load(tmp_path / "first")
    assert (killed.complete, killed.verdict, len(killed.cases)) == (False, "error", 14)


def test_the_deadline_ends_a_run_with_a_report_that_is_no_pass(sweep):
    report = sweep(HANGS, timeout=1000, deadline=5)
    assert (report.complete, report.stopped, report.verdict) == (False, "deadline", "error")


def test_a_deadline_that_comes_before_the_libraries_are_loaded(start, tmp_path):
    assert start("no-peer-2", "out", "--deadline", "0.01").wait(100) == 3
    assert store.load(tmp_path / "out").stopped == "deadline"
    assert marked(f"MARK={tmp_path}-out") == []


def test_two_sweeps_at_once_give_the_verdicts_of_one(start, sweep, tmp_path):
    # With two slots a GPU, either run's mesh would exhaust the other's.
    machine = machine_file(tmp_path, gpus=4, peer_limit=2, faults=[{"kind": "zeros", "pair": [3, 1]}])
    checks = "peer_add,peer_mesh,bandwidth"
    both = [start(machine, out, "--checks", checks, "--budget", "1") for out in ("a", "b")]
    assert [process.wait(250) for process in both] == [1, 1]
    alone = verdicts(sweep(machine, checks=checks, stack="cupy", budget=1))
    assert verdicts(store.load(tmp_path / "a")) == verdicts(store.load(tmp_path / "b")) == alone
