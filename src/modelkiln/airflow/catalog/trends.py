"""A model's pass rate, KL and size over its versions, as points to plot."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from modelkiln._util.text import size
from modelkiln.store.records import Entry

_MOST_VERSIONS = 20


@dataclass(frozen=True)
class Figure:
    value: float
    words: str
    method: object = None
    """What it was measured on. A line joins only figures that share it."""
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Point:
    version: str
    x: float
    """From 0 for the oldest version to 1 for the newest."""
    figure: Figure
    after: "Point | None"
    """The point before it, if the two can be compared."""


@dataclass(frozen=True)
class Trend:
    title: str
    top: float
    """The value at the top of its axis, which begins at 0."""
    top_words: str
    points: list[Point]


def _pass_rate(entry: Entry) -> Figure | None:
    if not (counts := entry.cases):
        return None
    return Figure(counts.passed / counts.total, str(counts), counts.digest, counts.interval)


def _kl(entry: Entry) -> Figure | None:
    if not (found := entry.checks.measured):
        return None
    return Figure(found.kl, f"{found.kl:.3f}", (found.text_sha256, found.method))


def _parity(entry: Entry) -> Figure | None:
    if not (found := entry.checks.parity):
        return None
    return Figure(next(iter(found.figures.values())), found.headline, found.text_sha256)


def _size(entry: Entry) -> Figure:
    return Figure(entry.size, size(entry.size))


def _points(versions: list[Entry], figure_of: Callable[[Entry], Figure | None]) -> list[Point]:
    points: list[Point] = []
    for number, entry in enumerate(versions):
        if figure := figure_of(entry):
            alike = points and points[-1].figure.method == figure.method
            x = number / (len(versions) - 1)
            points.append(Point(entry.version, x, figure, points[-1] if alike else None))
    return points


def trends(entries: Iterable[Entry]) -> list[Trend]:
    """The plots of two versions or more. Of a version's several entries, the first counts."""
    first: dict[str, Entry] = {}
    for entry in entries:
        first.setdefault(entry.version, entry)
    versions = sorted(first.values(), key=lambda entry: entry.built_at)[-_MOST_VERSIONS:]
    if len(versions) < 2:
        return []
    found = [Trend("Pass rate", 1, "100%", _points(versions, _pass_rate))]
    for title, figure_of in (
        ("KL from the source", _kl),
        ("Parity with the source", _parity),
        ("Size", _size),
    ):
        if points := _points(versions, figure_of):
            top = max((point.figure for point in points), key=lambda figure: figure.value)
            found.append(Trend(title, top.value or 1, top.words, points))
    return [trend for trend in found if trend.points]
