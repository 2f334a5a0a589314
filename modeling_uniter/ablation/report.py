"""An ablation's scores as a summary, a table and a plot."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from matplotlib.figure import Figure
from pydantic import TypeAdapter, ValidationError
from scipy import stats
from typing_extensions import TypedDict

from ..runtime.files import json_text
from ..runtime.outputs import OwnedFolder
from .rows import FINDINGS, META_SUM, ROWS

T = TypeVar("T")
Scores = dict[str, list[dict[str, float]]]  # for each row, each seed's scores
SUMMARY, TABLES, PLOT = REPORTS = ("ablation.json", "ablation.md", "ablation.png")


class Spread(TypedDict):
    mean: float
    std: float | None
    seeds: list[float]


class Gain(Spread):
    claim: str
    rows: list[str]
    paper: float
    verdict: str


Rows = dict[str, dict[str, Spread]]  # each row's figures


class Summary(TypedDict):
    seeds: list[int]
    rows: Rows
    findings: list[Gain]


def summarise(scores: Scores, seeds: list[int]) -> Summary:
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
            findings.append(Gain(claim=claim, rows=[better, worse], paper=paper, verdict=_verdict(gain), **gain))
    return Summary(seeds=seeds, rows=rows, findings=findings)


def _first(named: dict[str, T]) -> T:
    return next(iter(named.values()))


def _spread(values: list[float]) -> Spread:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "std": deviation, "seeds": values}


def _verdict(gain: Spread) -> str:
    """By the 95% t-interval of the differences, seed for seed."""
    if gain["std"] is None:
        return "needs more seeds"
    count = len(gain["seeds"])
    if abs(gain["mean"]) <= stats.t.ppf(0.975, count - 1) * gain["std"] / count**0.5:
        return "not shown"
    return "shows" if gain["mean"] > 0 else "reversed"


def adopt_report(folder: OwnedFolder) -> None:
    """A report that has no record is ours if its tables are those of its summary."""
    with suppress(OSError, UnicodeError, ValidationError):
        summary = TypeAdapter(Summary).validate_json((folder.path / SUMMARY).read_bytes())
        is_unedited = (folder.path / TABLES).read_text("utf-8") == _tables(summary)
        folder.adopt(SUMMARY, lambda: REPORTS if is_unedited else [PLOT])


def write_report(summary: Summary, folder: OwnedFolder) -> None:
    with folder.draft() as draft:
        (draft / SUMMARY).write_text(json_text(summary), "utf-8")
        (draft / TABLES).write_text(_tables(summary), "utf-8")
        _plot(_comparisons(summary), draft / PLOT)
        folder.install(draft)


def _comparisons(summary: Summary) -> dict[str, Rows]:
    comparisons: dict[str, Rows] = defaultdict(dict)
    for name, figures in summary["rows"].items():
        comparisons[ROWS[name].comparison][name] = figures
    return comparisons


def _tables(summary: Summary) -> str:
    lines = [f"Mean ± standard deviation over the seeds {', '.join(map(str, summary['seeds']))}, in percent.", ""]
    for title, rows in _comparisons(summary).items():
        cells = [[name, *map(_cell, figures.values()), f"{ROWS[name].paper:.1f}"] for name, figures in rows.items()]
        lines += _table([title, *_first(rows), "The paper's"], cells)
    if summary["findings"]:
        cells = [[f["claim"], f"{f['paper']:+.1f}", _cell(f, "+"), f["verdict"]] for f in summary["findings"]]
        lines += _table(["Finding", "The paper's gain", "Gain here", "Verdict"], cells)
    return "\n".join(lines)


def _cell(figure: Spread, sign: str = "") -> str:
    return f"{figure['mean']:{sign}.1f}" + ("" if figure["std"] is None else f" ± {figure['std']:.1f}")


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [*(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)), ""]


def _plot(comparisons: dict[str, Rows], path: Path) -> None:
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
