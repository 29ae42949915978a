"""The geometry of the page's charts, in percent, so that they fit any width with legible text.

Matplotlib is not used here: it takes longer for one chart than the whole page may take.
"""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from autoresearch.backend import Ceilings
from autoresearch.report import wording
from autoresearch.report.account import Shape
from autoresearch.report.axis import Axis
from autoresearch.report.progress import Point, Progress

# On a logarithmic chart, slower trials than this lie on its floor.
_SLOWEST = 0.01


@dataclass(frozen=True)
class Marker:
    style: str
    x: float
    y: float
    title: str
    text: str = ""


@dataclass
class Plot:
    x: Axis
    y: Axis
    x_title: str
    y_title: str
    paths: list[tuple[str, str]] = field(default_factory=list)
    """Like `legend`, each with its style first."""
    markers: list[Marker] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)

    def at(self, point: Point) -> Point:
        return self.x.place(point[0]), round(100 - self.y.place(point[1]), 1)

    def line(self, style: str, points: Iterable[Point]) -> None:
        if corners := " ".join("{:g},{:g}".format(*self.at(point)) for point in points):
            self.paths.append((style, f"M{corners}"))

    def dots(self, style: str, points: Iterable[Point], stroke: str = "h0") -> None:
        """One path for them all, since a browser is slow with an element for each."""
        spots = dict.fromkeys(map(self.at, points))
        self.paths.append((style, "".join(f"M{x:g},{y:g}{stroke}" for x, y in spots)))

    def mark(self, style: str, point: Point, title: str, text: str = "") -> None:
        self.markers.append(Marker(style, *self.at(point), title, text))


def progress_plot(progress: Progress) -> Plot:
    speeds = [*progress.speeds, progress.ceiling]
    y = Axis(0, 1.06 * max(speeds), suffix="×")
    if progress.logarithmic:
        y = Axis.around((max(s, _SLOWEST) for s in speeds), logarithmic=True, suffix="×")
    x = Axis(0, 1.01 * max(progress.end, 0.01))
    title = f"Speed over {progress.baseline}" + ", on a logarithmic scale" * progress.logarithmic
    plot = Plot(x, y, progress.unit, title)
    plot.dots("tried", progress.tried)
    plot.dots("failed", ((time, 0) for time in progress.failed), "v-3")
    plot.line("baseline", [(0, 1), (x.high, 1)])
    plot.line("ceiling", [(0, progress.ceiling), (x.high, progress.ceiling)])
    plot.line("best", progress.steps)
    for point in progress.reverted:
        plot.mark("reverted", point, "correct, but no faster than the best so far")
    for time, speedup, trial in progress.kept:
        plot.mark("kept", (time, speedup.ratio), f"trial {trial}: {wording.interval(speedup)}")
    kept = len({trial for _, _, trial in progress.kept})
    plot.legend = [
        ("kept", f"{kept:,} kept"),
        ("reverted", f"{len(progress.reverted):,} reverted"),
        ("failed", f"{len(progress.failed):,} failed"),
        ("tried", f"{len(progress.tried):,} only timed briefly"),
        ("baseline", "baseline"),
        ("ceiling", f"ceiling, {progress.ceiling:.3g}×"),
    ]
    return plot


def rooflines(shapes: Sequence[Shape], *, numbered: bool) -> list[Plot]:
    """One for each pair of ceilings, since those depend on the dtype."""
    groups = collections.defaultdict(list)
    for shape in shapes:
        if shape.ceilings and shape.measurement and shape.entry.flops and shape.entry.bytes:
            groups[shape.ceilings].append(shape)
    return [_roofline(ceilings, group, numbered) for ceilings, group in groups.items()]


def _roofline(ceilings: Ceilings, shapes: Sequence[Shape], numbered: bool) -> Plot:
    unit, per = ("TFLOP/s", 1e12) if ceilings.flops_per_s >= 1e12 else ("GFLOP/s", 1e9)
    peak, slope = ceilings.flops_per_s / per, ceilings.bytes_per_s / per
    found = [
        (shape, measured, shape.entry.flops / shape.entry.bytes, shape.entry.flops * 1e6 / per)
        for shape in shapes
        if (measured := shape.measurement)
    ]
    intensities = [peak / slope, *(intensity for _, _, intensity, _ in found)]
    x = Axis.around([min(intensities) / 2, max(intensities) * 2], logarithmic=True)
    rates = [work / time for _, each, _, work in found for time in (each.time_us, each.baseline_us)]
    y = Axis.around([*rates, peak, slope * x.low], logarithmic=True)
    plot = Plot(x, y, "FLOPs a byte", unit)
    plot.line("ceiling", [(x.low, slope * x.low), (peak / slope, peak), (x.high, peak)])
    for shape, measured, intensity, work in found:
        theirs, ours = ((intensity, work / us) for us in (measured.baseline_us, measured.time_us))
        plot.line("link", [theirs, ours])
        share = f"{measured.baseline_roofline_share:.0%} of the roofline"
        plot.mark("rival", theirs, f"{measured.baseline} at {shape.label}: {share}")
        share = f"{measured.roofline_share:.0%} of the roofline"
        plot.mark("kept", ours, f"{shape.label}: {share}", str(shape.number) * numbered)
    roof = ("ceiling", wording.ceilings(ceilings))
    plot.legend = [("kept", "best kernel"), ("rival", "baseline"), roof]
    return plot


@dataclass(frozen=True)
class Range:
    """A row of a chart that compares speedups."""

    low: float
    centre: float
    high: float
    tone: str
    """A verdict, if it has one."""
    dots: Sequence[float] = ()


def range_axis(ranges: Iterable[Range | None]) -> Axis:
    ends = [1.0, *(end for each in ranges if each for end in (each.low, each.high))]
    return Axis.around(ends, logarithmic=max(ends) > 4 * min(ends), suffix="×")
