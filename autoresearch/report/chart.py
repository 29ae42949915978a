"""`progress.png`: the page's progress charts, as a picture to pass on."""

import io
import math
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from autoresearch.report.account import Account
from autoresearch.report.progress import Point, Progress
from autoresearch.text import one_line

_LONGEST_LABEL = 90


def progress_chart(account: Account) -> bytes:
    shapes = account.searched
    columns = 1 if len(shapes) < 4 else 2
    rows = max(1, math.ceil(len(shapes) / columns))
    image = io.BytesIO()
    # A label is never a formula, and may have letters that the font lacks.
    plain = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
    with plain, warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(8 * columns, 4 * rows), dpi=110, layout="constrained")
        for place, shape in enumerate(shapes, start=1):
            axes = figure.add_subplot(rows, columns, place)
            axes.set_title(one_line(shape.label, _LONGEST_LABEL))
            if progress := Progress.of(shape, account.elapsed_s):
                _draw(axes, progress)
            else:
                axes.text(0.5, 0.5, "Nothing was timed", ha="center")
                axes.set_axis_off()
        figure.savefig(image, format="png")
    return image.getvalue()


def _draw(axes: Axes, progress: Progress) -> None:
    def plot(points: list[Point], marks: str, **style: object) -> None:
        if points:
            axes.plot(*zip(*points, strict=True), marks, **style)  # type: ignore[arg-type]

    baseline, foot = one_line(progress.baseline, _LONGEST_LABEL // 2), axes.get_xaxis_transform()
    plot(progress.tried, ".", ms=4, color="0.6", label="trial")
    plot(progress.reverted, "o", color="C1", fillstyle="none", label="reverted")
    plot([(time, 0.02) for time in progress.failed], "|C3", transform=foot, label="failed")
    plot(progress.steps, "-C2")
    plot([(time, speedup.ratio) for time, speedup, _ in progress.kept], "oC2", label="kept")
    axes.axhline(1, color="C0", label="baseline")
    axes.axhline(progress.ceiling, color="k", ls=":", label="roofline")
    if progress.logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.set(xlabel=progress.unit, ylabel=f"speed over {baseline}")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=6, frameon=False)
