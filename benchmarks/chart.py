"""Draws each row's ratio to its best peer. Usage: python -m benchmarks.chart OUT.png RESULTS.json...

The inputs are what `python -m benchmarks --json` writes. A later file's row replaces an earlier one's.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(out: str, *paths: str) -> None:
    rows = {name: row for path in paths for name, row in json.loads(Path(path).read_text())["rows"].items()}
    ratios, targets = ([row[key] for row in rows.values()] for key in ("ratio", "target"))
    figure = Figure(figsize=(7.5, 0.28 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= target else "tab:orange" for ratio, target in zip(ratios, targets, strict=True)]
    axes.barh(list(rows), ratios, color=colours)
    axes.plot(targets, list(rows), "k|", markersize=12, markeredgewidth=2, label="target")
    for place, (ratio, target) in enumerate(zip(ratios, targets, strict=True)):
        axes.text(max(ratio, target) + 0.1, place, f"{ratio:.2f}×", va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    widest = 1.12 * max(*ratios, *targets)
    axes.set(xlabel="the best peer's time ÷ cupynn's", xlim=(0, widest), ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
