"""`report.html` and `fleet.html`: one file each, with no script and nothing to fetch."""

from peersweep import text
from peersweep.checks import CHECK_NAMES
from peersweep.model import Report
from peersweep.report import tables, wording


def render(report: Report) -> str:
    series = tables.by_count(report)
    cases = text.grouped(report.cases, lambda case: case.check)
    return fill(
        "report.html",
        report=report,
        chart=text.grouped(series.items(), lambda item: item[0][0]),
        counts=range(1, 1 + max((count for row in series.values() for count in row), default=0)),
        onsets={(onset.check, onset.stack): onset.gpus for onset in report.onsets},
        checks={check: cases[check] for check in (*CHECK_NAMES, *cases) if check in cases},
    )


def fill(template: str, **values: object) -> str:
    import jinja2  # showing a saved run writes no page, and should not wait for this import

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(tables=tables, text=text, wording=wording)
    return text.printable(environment.get_template(template).render(values))
