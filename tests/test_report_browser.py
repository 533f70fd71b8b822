"""report.html as Chromium lays it out, in light and in dark."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from peersweep.report import page
from reports import amend, corrupting, hostile, out_of_slots, sweep

# The report has no script and allows none, so a page round it does the measuring.
PROBE = """
<iframe id="wide" src="16.html" width="1100" height="800"></iframe>
<iframe id="phone" src="16.html" width="380" height="800"></iframe>
<iframe id="single" src="1.html" width="1100" height="800"></iframe>
<iframe id="hostile" src="hostile.html" width="1100" height="800"></iframe>
<pre></pre>
<script>
function measure({contentDocument: page, contentWindow: view}) {
  const all = selector => [...page.querySelectorAll(selector)];
  const look = cell => {
    const {color, backgroundColor} = view.getComputedStyle(cell);
    return {verdict: cell.classList[0], text: cell.innerText, color, backgroundColor};
  };
  const columnOf = cell => all(".chart thead th").find(th => th.offsetLeft == cell.offsetLeft).innerText;
  const overflows = element => element.scrollWidth > element.clientWidth;
  return {
    body: look(page.body),
    sections: all("header, section").map(element => element.id),
    verdict: page.querySelector("h1").innerText,
    onsets: all(".chart .onset").map(columnOf),
    matrix: all(".matrix tr").slice(1).map(row => [...row.querySelectorAll("td")].map(look)),
    pageOverflows: overflows(page.documentElement),
    tableOverflows: all(".scroll, td").some(overflows),
    active: all("script, img, link, iframe, [src], [href]:not([href^='#'])").length,
  };
}
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  Object.fromEntries([...document.querySelectorAll("iframe")].map(frame => [frame.id, measure(frame)])));
</script>
"""
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"""


@pytest.fixture(scope="module", params=["dark", "light"])
def seen(request, tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    large = corrupting(out_of_slots(sweep(16, no_peer=[(0, 15)]), 10), (2, 5))
    large = amend(large, lambda case: case.devices == (3, 4), verdict="error", error="gpu_busy")
    large = amend(large, lambda case: case.devices == (4, 3), verdict="skip")
    folder = tmp_path_factory.mktemp(request.param)
    for name, report in {"16": large, "1": sweep(1), "hostile": hostile()}.items():
        (folder / f"{name}.html").write_text(page.render(report), encoding="utf-8")
    (folder / "probe.html").write_text(PROBE)
    command = [
        chromium,
        *FLAGS.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),  # as root it does not start otherwise
        f"--user-data-dir={folder / 'profile'}",
        f"--blink-settings=preferredColorScheme={int(request.param == 'light')}",
        (folder / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1])) | {"scheme": request.param}


def luminance(colour):
    """As WCAG 2 defines it."""
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(one, other):
    darker, lighter = sorted([luminance(one), luminance(other)])
    return (lighter + 0.05) / (darker + 0.05)


def test_the_verdict_comes_first(seen):
    assert seen["wide"]["sections"][:4] == ["verdict", "counts", "pairs", "findings"]
    assert "FAULT" in seen["wide"]["verdict"] and "PASS" in seen["single"]["verdict"]


def test_each_onset_is_marked_under_its_count(seen):
    assert seen["wide"]["onsets"] == ["10", "10"]
    assert seen["single"]["onsets"] == []


def test_a_cell_shows_verdict_link_and_bandwidth(seen):
    matrix = seen["wide"]["matrix"]
    assert [len(row) for row in matrix] == [16] * 16
    assert matrix[2][5]["text"].split() == ["✕", "PIX", "24.0"]
    assert matrix[5][2]["text"].split() == ["✓", "PIX", "24.0"]


def test_sixteen_gpus_fit_a_laptop_and_only_tables_scroll_on_a_phone(seen):
    assert not seen["wide"]["pageOverflows"] and not seen["wide"]["tableOverflows"]
    assert not seen["phone"]["pageOverflows"] and seen["phone"]["tableOverflows"]


def test_it_is_legible_without_colour_vision(seen):
    body = seen["wide"]["body"]
    assert (luminance(body["backgroundColor"]) < 0.5) == (seen["scheme"] == "dark")
    cells = {cell["verdict"]: cell for row in seen["wide"]["matrix"] for cell in row}
    assert len({cell["text"][0] for cell in cells.values()}) == len(cells) == 5
    assert all(contrast(look["color"], look["backgroundColor"]) >= 4.5 for look in [body, *cells.values()])
    assert contrast(cells["fault"]["backgroundColor"], cells["pass"]["backgroundColor"]) >= 3


def test_nothing_is_fetched_or_run_whatever_the_report_holds(seen):
    assert seen["wide"]["active"] == seen["hostile"]["active"] == 0
    assert "<script>document.title = 1</script>" in seen["hostile"]["body"]["text"]
