"""An ablation's scores as a summary, a table and a plot."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from ..runtime.files import replacing, write_json
from .rows import FINDINGS, META_SUM, ROWS

Scores = dict[str, list[dict[str, float]]]  # for each row, each seed's scores
Summary = dict[str, Any]


def summarise(scores: Scores) -> Summary:
    """A row's first figure is the one that it is compared by."""
    rows = {}
    for name, runs in scores.items():
        if len(ROWS[name].scored) > 1:
            runs = [{META_SUM: sum(run.values())} | run for run in runs]
        rows[name] = {figure: _spread([run[figure] for run in runs]) for figure in runs[0]}
    findings = []
    for claim, better, worse in FINDINGS:
        if better in rows and worse in rows:
            gain = _spread(np.subtract(_first(rows[better])["seeds"], _first(rows[worse])["seeds"]).tolist())
            paper = round(ROWS[better].paper - ROWS[worse].paper, 2)
            findings.append({"claim": claim, "rows": [better, worse], "paper": paper, "verdict": _verdict(gain)} | gain)
    return {"rows": rows, "findings": findings}


def _first(figures: dict[str, Any]) -> dict[str, Any]:
    return next(iter(figures.values()))


def _spread(values: list[float]) -> dict[str, Any]:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "std": deviation, "seeds": values}


def _verdict(gain: dict[str, Any]) -> str:
    """By the 95% t-interval of the differences, seed for seed."""
    if (count := len(gain["seeds"])) < 2:
        return "needs more seeds"
    if abs(gain["mean"]) <= stats.t.ppf(0.975, count - 1) * gain["std"] / count**0.5:
        return "not shown"
    return "shows" if gain["mean"] > 0 else "reversed"


def write_report(summary: Summary, folder: Path) -> None:
    comparisons: dict[str, dict[str, Any]] = {}
    for name, figures in summary["rows"].items():
        comparisons.setdefault(ROWS[name].comparison, {})[name] = figures
    lines = [f"Mean ± standard deviation over the seeds {', '.join(map(str, summary['seeds']))}, in percent.", ""]
    for title, rows in comparisons.items():
        cells = [[name, *map(_cell, figures.values()), f"{ROWS[name].paper:.1f}"] for name, figures in rows.items()]
        lines += _table([title, *_first(rows), "The paper's"], cells)
    if summary["findings"]:
        cells = [[f["claim"], f"{f['paper']:+.1f}", _cell(f, "+"), f["verdict"]] for f in summary["findings"]]
        lines += _table(["Finding", "The paper's gain", "Gain here", "Verdict"], cells)
    with replacing(folder / "ablation.md") as stream:
        stream.write("\n".join(lines))
    write_json(folder / "ablation.json", summary)
    _plot(comparisons, folder / "ablation.png")


def _cell(figure: dict[str, Any], sign: str = "") -> str:
    return f"{figure['mean']:{sign}.1f}" + ("" if figure["std"] is None else f" ± {figure['std']:.1f}")


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [*(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)), ""]


def _plot(comparisons: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(rows) + 0.5 for rows in comparisons.values()]
    figure = Figure((7, 0.27 * sum(heights) + 0.9 * len(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, rows) in zip(panels, comparisons.items(), strict=True):
        for place, spread in enumerate(map(_first, rows.values())):
            panel.errorbar(spread["mean"], place, xerr=spread["std"], fmt="o", color="tab:blue", capsize=3)
            panel.plot(spread["seeds"], [place] * len(spread["seeds"]), "|", color="black")
        panel.set(yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5), title=title)
        panel.set_xlabel(f"{next(iter(_first(rows)))}: mean, standard deviation and each seed")
        panel.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=110)
