"""`peersweep report`: saved runs, shown again."""

import os
from pathlib import Path

from rich.console import Console

from peersweep.judge import exit_status
from peersweep.report import fleet, store, terminal


def run(path: Path, out: str | None, as_json: bool) -> int:
    report = store.load(path)
    folder = store.create(out) if out else path if path.is_dir() and os.access(path, os.W_OK) else None
    if folder and not (path.is_dir() and folder.samefile(path)):
        store.save(report, folder)
    elif folder and store.outdated(folder):
        store.render(report, folder)  # report.json and the journal stay: the run may still be writing them
    if as_json:
        print(store.as_json(report), end="")
    else:
        terminal.show(report, Console(), folder)
    return exit_status(report)


def nodes(paths: list[Path], out: str | None, as_json: bool) -> int:
    survey = fleet.survey(paths)
    if out:
        fleet.save(survey, store.create(out))
    if as_json:
        print(store.as_json(survey), end="")
    else:
        fleet.show(survey, Console())
    return survey.exit_status
