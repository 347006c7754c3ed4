"""What the previews share: a row of square panels that ends with the loss curve."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cupynn.common.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PANEL = 480  # Pixels.
_LEFT, _RIGHT, _BOTTOM, _TOP = 64, 20, 52, 40  # Room around a panel for its labels.
_DPI = 100


@contextmanager
def preview(path: Path, pictures: int, losses: Sequence[tuple[int, float]]) -> Iterator[list[Axes]]:
    """Yields axes to draw on, then saves them. pyplot is left alone, so a notebook's figures and back end are too."""
    from matplotlib import style
    from matplotlib.figure import Figure

    pitch = _LEFT + PANEL + _RIGHT
    width, height = (pictures + 1) * pitch, _BOTTOM + PANEL + _TOP
    with style.context("default"):
        figure = Figure((width / _DPI, height / _DPI), _DPI)
        *axes, last = (
            figure.add_axes((left / width, _BOTTOM / height, PANEL / width, PANEL / height))
            for left in range(_LEFT, width, pitch)
        )
        yield axes
        _draw_losses(last, losses)
        with replacing(path) as partial:
            figure.savefig(partial, pil_kwargs={"compress_level": 3})


def _draw_losses(axes: Axes, losses: Sequence[tuple[int, float]]) -> None:
    from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

    steps, values = [step for step, _ in losses], [value for _, value in losses]
    axes.plot(steps, values, linewidth=1.2, marker="." if len(losses) < 20 else "")
    if values and min(values) > 0 and max(values) > 10 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if max(values) < 1e4 * min(values) else (1,)))
        # The default labels are typeset as mathematics, which takes longer than the rest of the figure.
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_locator(NullLocator())
    axes.set(title="Loss", xlabel="step")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
