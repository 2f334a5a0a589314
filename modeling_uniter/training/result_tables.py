"""Figures over several seeds, and tables of them as Markdown, CSV and LaTeX."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from typing_extensions import TypedDict

from ..tasks.prediction_files import write_csv

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


class Spread(TypedDict):
    mean: float
    std: float | None
    seeds: list[float]


Cell = Spread | float | str | None


def spread(values: Sequence[float]) -> Spread:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "std": deviation, "seeds": list(values)}


class ResultTable(NamedTuple):
    """`rows` has each row's cells by column. A number is shown as `number`, such as "+.1f"."""

    title: str
    rows: Mapping[str, Mapping[str, Cell]]
    number: str = ".1f"

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for cells in self.rows.values() for column in cells))

    def shown(self) -> list[list[str]]:
        """The header, and then the rows."""
        rows = (
            [name, *(self._text(cells.get(column)) for column in self.columns)] for name, cells in self.rows.items()
        )
        return [[self.title, *self.columns], *rows]

    def markdown(self) -> str:
        header, *rows = ([re.sub(r"[|<\[`\\]", r"\\\g<0>", cell) for cell in row] for row in self.shown())
        return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))

    def latex(self) -> str:
        header, *rows = (
            " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in self.shown()
        )
        opening = rf"\begin{{tabular}}{{l{'r' * len(self.columns)}}}"
        return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])

    def _text(self, cell: Cell) -> str:
        if isinstance(cell, dict):
            deviation = "" if cell["std"] is None else f" ± {cell['std']:{self.number.lstrip('+')}}"
            return self._text(cell["mean"]) + deviation
        return " ".join((cell or "").split()) if isinstance(cell, str | None) else f"{cell:{self.number}}"


def write_tables(tables: Sequence[ResultTable], stem: Path) -> None:
    """`stem`.tex has a `tabular` for each, and `stem`.csv a line for each cell, unrounded."""
    stem.with_suffix(".tex").write_text("\n".join(table.latex() for table in tables), "utf-8")
    lines = (
        [
            table.title,
            name,
            column,
            *((cell["mean"], cell["std"], len(cell["seeds"])) if isinstance(cell, dict) else (cell, None, None)),
        ]
        for table in tables
        for name, cells in table.rows.items()
        for column, cell in cells.items()
        if cell is not None
    )
    write_csv([["table", "row", "column", "value", "std", "seeds"], *lines], stem.with_suffix(".csv"))
