"""Results as Markdown, padded so that it reads as well in a terminal."""

from collections.abc import Callable, Iterator

from .catalog import IDLE_CLIENTS, LOADS, MANY_DICTS, PAYLOADS, SCALES, SIZES, SUBJECTS
from .results import Results
from .targets import verdicts


def duration(seconds: float) -> str:
    if seconds < 0.0009995:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def count(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}"


def gigabytes(value: float) -> str:
    return f"{value / 1e9:.2f}"


def mebibytes(value: float) -> str:
    return f"{value / 2**20:,.1f} MiB"


# The figure, its heading and its format.
Column = tuple[str, str, Callable[[float], str]]

SPEED: list[Column] = [
    ("round trip", "round trip", duration),
    ("round trip p99", "p99", duration),
    ("calls/s", "calls/s, 64 in flight", count),
    ("items/s", "items/s, one stream", count),
    ("bytes/s", "GB/s, 64 MiB echoed", gigabytes),
]
BY_SUBJECT: dict[str, list[Column]] = {
    "Speed": SPEED,
    "What workers send, echoed": [(heading, heading, duration) for heading in LOADS.values()],
    f"{MANY_DICTS:,} small dicts, one way": [
        ("many dicts", "time", duration),
        ("many dicts in cbor2", "cbor2 alone", duration),
    ],
    "Small calls beside a load on the same connection": [
        ("beside stream p99", "flat-out stream: p99", duration),
        ("beside stream worst", "worst", duration),
        ("beside stream calls", "calls made", count),
        ("beside transfer p99", "1 GiB echoed: p99", duration),
        ("beside transfer worst", "worst", duration),
        ("beside transfer calls", "calls made", count),
    ],
    "Connections": [
        ("first answer", "connect to first answer", duration),
        ("idle CPU", "CPU while idle, both ends", "{:.3%}".format),
        ("round trip alone", "round trip alone", duration),
        ("round trip among idle", f"among {IDLE_CLIENTS:,} idle clients", duration),
    ],
    "A plain `def` handler, which runs in a thread": [("def round trip", "round trip", duration)],
}
BY_LOAD = {
    "Payloads, echoed": list(PAYLOADS),
    "Many at once": [f"{crowd} {kind}" for kind, crowds in SCALES.items() for crowd in crowds],
}


def _table(title: str, head: list[str], rows: list[list[str]], names: int = 1) -> Iterator[str]:
    """The first `names` columns are text. Rows and columns with no figure are left out."""
    rows = [row for row in rows if any(row[names:])]
    if not rows:
        return
    columns = []
    for index, (heading, *cells) in enumerate(zip(head, *rows, strict=True)):
        if any(cells):
            width = max(3, len(heading), *map(len, cells))
            pad, end = (str.ljust, "-") if index < names else (str.rjust, ":")
            rule = "-" * (width - 1) + end
            columns.append([pad(cell, width) for cell in (heading, rule, *cells)])
    lines = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    yield "\n".join((f"### {title}", "", *lines))


def _blocks(results: Results) -> Iterator[str]:
    def cell(subject: str, figure: str, form: Callable[[float], str]) -> str:
        value = results.median(subject, figure)
        return "" if value is None else form(value)

    for title, columns in BY_SUBJECT.items():
        rows = [[s, *(cell(s, figure, form) for figure, _, form in columns)] for s in SUBJECTS]
        yield from _table(title, ["subject", *(heading for _, heading, _ in columns)], rows)
    rows = [[size, *(cell(s, f"array of {size}", duration) for s in SUBJECTS)] for size in SIZES]
    yield from _table("Arrays by size, echoed", ["size", *SUBJECTS], rows)
    for title, loads in BY_LOAD.items():
        rows = [
            [s, load, cell(s, f"{load} time", duration), cell(s, f"{load} memory", mebibytes)]
            for s in SUBJECTS
            for load in loads
        ]
        yield from _table(title, ["subject", "load", "time", "peak memory, both ends"], rows, 2)
    rows = [
        [
            verdict.subject,
            verdict.measure,
            f"{verdict.ratio:.2f}",
            f"{'≥' if verdict.at_least else '≤'} {verdict.bound:g}",
            "met" if verdict.met else "MISSED",
        ]
        for verdict in verdicts(results)
    ]
    yield from _table("Targets", ["subject", "measure", "ratio", "target", "result"], rows, 2)
    for subject, reason in results.left_out.items():
        yield f"Left out {subject}: {reason}."
    for measurement, reason in results.failed.items():
        yield f"FAILED {measurement}: {reason}."
    runs = "One run" if results.runs == 1 else f"Medians of {results.runs} interleaved runs"
    versions = "".join(f", {name} {version}" for name, version in results.versions.items())
    yield f"{runs} on {results.machine}{versions}."


def markdown(results: Results) -> str:
    return "\n\n".join(_blocks(results)) + "\n"
