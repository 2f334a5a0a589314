"""A plot of a run's log: one panel for each objective's loss, and one for each validation figure."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from .hub_files import CURVES

COLUMNS = 3


def plot_curves(log: Sequence[Mapping[str, float]], folder: Path) -> bool:
    """False if the log has nothing to plot."""
    series: dict[str, dict[float, float]] = defaultdict(dict)
    for entry in log:
        for name, value in entry.items():
            if name.startswith("eval_") or (name.endswith("loss") and name != "train_loss"):
                series[name][entry["step"]] = value
    if any(name.endswith("_loss") and not name.startswith("eval_") for name in series):
        del series["loss"]  # a mean over objectives of different scales
    panels = [name for name in series if not name.startswith("eval_")]
    panels += [name for name in series if name.removeprefix("eval_") not in panels and len(series[name]) > 1]
    if not panels:
        return False
    from matplotlib.figure import Figure

    rows, columns = math.ceil(len(panels) / COLUMNS), min(len(panels), COLUMNS)
    width, height = 3.6 * columns, 2.7 * rows
    figure = Figure((width, height))
    margins = {"left": 0.65 / width, "right": 1 - 0.15 / width, "bottom": 0.5 / height, "top": 1 - 0.35 / height}
    figure.subplots_adjust(**margins, wspace=0.25, hspace=0.45)
    for place, name in enumerate(panels, 1):
        panel, title = figure.add_subplot(rows, columns, place), name.removeprefix("eval_")
        for key, label, style in ((title, "training", ".-C0"), (f"eval_{title}", "validation", "o-C1")):
            if key in series:
                panel.plot(list(series[key]), list(series[key].values()), style, label=label, markersize=4)
        panel.set_title(title, parse_math=False)
        panel.set_xlabel("update")
        panel.locator_params(nbins=5)
        panel.legend(loc="best", frameon=False)
    figure.savefig(folder / CURVES, dpi=100)
    return True
