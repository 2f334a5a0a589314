"""An ablation's scores as a summary, a table and a plot."""

from collections import defaultdict
from collections.abc import Mapping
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
from ..training.seeds import Cell, ResultTable, Spread, spread, write_tables
from .rows import FINDINGS, META_SUM, PRETRAINING, ROWS, Finding, Row

T = TypeVar("T")
Scores = dict[str, list[dict[str, float]]]  # for each row, each seed's scores
SUMMARY, TABLES, PLOT, *_ = REPORTS = tuple(f"ablation.{kind}" for kind in ("json", "md", "png", "csv", "tex"))


class Gain(Spread):
    claim: str
    rows: list[str]
    paper: float | None
    verdict: str


Rows = dict[str, dict[str, Spread]]  # each row's figures


class Summary(TypedDict):
    seeds: list[int]
    rows: Rows
    findings: list[Gain]


def summarise(scores: Scores, seeds: list[int], known: Mapping[str, Row] = ROWS) -> Summary:
    """A row's first figure is the one that it is compared by."""
    rows = {}
    for name, runs in scores.items():
        if known[name].comparison == PRETRAINING:
            runs = [{META_SUM: sum(run.values())} | run for run in runs]
        rows[name] = {figure: spread([run[figure] for run in runs]) for figure in runs[0]}
    findings, own = (
        [],
        [Finding(f"{name} beats {row.against}", name, row.against) for name, row in known.items() if row.against],
    )
    for claim, better, worse in (*FINDINGS, *own):
        if better in rows and worse in rows:
            gain = spread(np.subtract(_first(rows[better])["seeds"], _first(rows[worse])["seeds"]).tolist())
            theirs = [figure for name in (better, worse) if (figure := known[name].paper) is not None]
            paper = round(theirs[0] - theirs[1], 2) if len(theirs) == 2 else None
            findings.append(Gain(claim=claim, rows=[better, worse], paper=paper, verdict=_verdict(gain), **gain))
    return Summary(seeds=seeds, rows=rows, findings=findings)


def _first(named: dict[str, T]) -> T:
    return next(iter(named.values()))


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
        is_unedited = (folder.path / TABLES).read_text("utf-8") == _markdown(summary)
        folder.adopt(SUMMARY, lambda: [TABLES, PLOT] if is_unedited else [PLOT])


def write_report(summary: Summary, folder: OwnedFolder) -> None:
    with folder.draft() as draft:
        (draft / SUMMARY).write_text(json_text(summary), "utf-8")
        (draft / TABLES).write_text(_markdown(summary), "utf-8")
        write_tables(_tables(summary), draft / TABLES)
        _plot(_comparisons(summary), draft / PLOT)
        folder.install(draft)


def _comparisons(summary: Summary) -> dict[str, Rows]:
    comparisons: dict[str, Rows] = defaultdict(dict)
    for name, figures in summary["rows"].items():
        comparisons[ROWS[name].comparison if name in ROWS else PRETRAINING][name] = figures
    return comparisons


def _tables(summary: Summary) -> list[ResultTable]:
    def of_paper(name: str) -> dict[str, Cell]:
        return {"The paper's": ROWS[name].paper} if name in ROWS else {}

    tables = [
        ResultTable(title, {name: {**figures, **of_paper(name)} for name, figures in rows.items()})
        for title, rows in _comparisons(summary).items()
    ]
    findings: dict[str, dict[str, Cell]] = {
        gain["claim"]: {
            "The paper's gain": gain["paper"],
            "Gain here": spread(gain["seeds"]),
            "Verdict": gain["verdict"],
        }
        for gain in summary["findings"]
    }
    return tables + [ResultTable("Finding", findings, "+.1f")] * bool(findings)


def _markdown(summary: Summary) -> str:
    opening = f"Mean ± standard deviation over the seeds {', '.join(map(str, summary['seeds']))}, in percent.\n"
    return "\n".join([opening, *(table.markdown() for table in _tables(summary))])


def _plot(comparisons: dict[str, Rows], path: Path) -> None:
    heights = [len(rows) + 0.5 for rows in comparisons.values()]
    figure = Figure((7, 0.27 * sum(heights) + 0.9 * len(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, rows) in zip(panels, comparisons.items(), strict=True):
        for place, figures in enumerate(map(_first, rows.values())):
            panel.errorbar(figures["mean"], place, xerr=figures["std"], fmt="o", color="tab:blue", capsize=3)
            panel.plot(figures["seeds"], [place] * len(figures["seeds"]), "|", color="black")
        panel.set(yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5), title=title)
        panel.set_xlabel(f"{next(iter(_first(rows)))}: mean, standard deviation and each seed")
        panel.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=110)
