"""`peersweep report`: saved runs, shown again."""

from pathlib import Path

from rich.console import Console

from peersweep.judge import exit_status
from peersweep.report import fleet, store, terminal


def run(path: Path, out: str | None, as_json: bool) -> int:
    report = store.load(path)
    if out:
        store.save(report, store.create(out))
    if as_json:
        print(store.as_json(report), end="")
    else:
        terminal.show(report, Console())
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
