"""The distinct errors of a log, as JSON and as text."""

import textwrap
from dataclasses import dataclass, field
from typing import BinaryIO

import msgspec

from peersweep.errors import ERRORS, ErrorName
from peersweep.explain import mentions
from peersweep.explain.text import Window, windows


@dataclass
class Seen:
    """Every mention of one error."""

    error: ErrorName
    line: int  # of the first
    quote: str
    count: int = 0
    codes: list[int] = field(default_factory=list)  # today's numbers, in order of appearance
    xids: set[int] = field(default_factory=set)
    gpus: set[int] = field(default_factory=set)  # the log's own ordinals


@dataclass
class Explanation:
    errors: list[Seen]

    @property
    def checks(self) -> list[str]:
        return list(dict.fromkeys(check for seen in self.errors for check in ERRORS[seen.error].checks))


def read(stream: BinaryIO) -> Explanation:
    errors: dict[ErrorName, Seen] = {}
    echoes: dict[ErrorName, Seen] = {}
    for window in windows(stream):
        _tally(errors, window, mentions.ERRORS)
        if not errors:
            _tally(echoes, window, mentions.ECHOES)
    return Explanation(list((errors or echoes).values()))


def _tally(errors: dict[ErrorName, Seen], window: Window, rules: mentions.Rules) -> None:
    for mention in mentions.find(window.text, rules):
        if mention.start not in window.own:
            continue
        if mention.error not in errors:
            line, quote = window.block.locate(mention.start - window.own.start)
            errors[mention.error] = Seen(mention.error, line, quote)
        seen = errors[mention.error]
        seen.count += 1
        seen.gpus.update(mention.gpus)
        if mention.code and mention.code not in seen.codes:
            seen.codes.append(mention.code)
        if mention.xid:
            seen.xids.add(mention.xid)


def to_json(explanation: Explanation) -> bytes:
    errors = [
        {
            "error": seen.error,
            "code": seen.codes[0] if seen.codes else None,
            "line": seen.line,
            "count": seen.count,
            "gpus": sorted(seen.gpus),
        }
        for seen in explanation.errors
    ]
    return msgspec.json.encode({"errors": errors, "checks": explanation.checks})


def describe(explanation: Explanation) -> str:
    if not explanation.errors:
        return (
            "No known CUDA, NCCL or driver error in this log.\n"
            "Wrong data and many hangs print nothing. To test the machine for those:\n\n"
            "    peersweep sweep"
        )
    sweep = (
        "To settle it, run this on the machine that wrote the log, or add --run there:\n\n"
        f"    peersweep sweep --checks {','.join(explanation.checks)}"
    )
    return "\n\n".join([*map(_paragraph, explanation.errors), sweep])


def _paragraph(seen: Seen) -> str:
    kind = ERRORS[seen.error]
    numbers = ", ".join([*(f"code {n}" for n in seen.codes), *(f"Xid {n}" for n in sorted(seen.xids))])
    gpus = ", ".join(map(str, sorted(seen.gpus)))
    rows = {
        "Seen": f"{seen.count:,} times, first on line {seen.line}"
        if seen.count > 1
        else f"once, on line {seen.line}",
        "Log": seen.quote,
        "GPUs": f"{gpus} (the log's own ordinals: nvidia-smi may number them otherwise)" if gpus else "",
        "Unknown": f"The log cannot tell {kind.doubt}",
        "Next": kind.next_step,
    }
    title = f"{seen.error} ({numbers}): {kind.meaning}" if numbers else f"{seen.error}: {kind.meaning}"
    wrapped = (
        textwrap.fill(text, 110, initial_indent=f"    {label:9}", subsequent_indent=" " * 13)
        for label, text in rows.items()
        if text
    )
    return "\n".join([title, *wrapped])
