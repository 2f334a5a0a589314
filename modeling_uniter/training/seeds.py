"""One run for each of several seeds, and tables of their means and spreads as Markdown, CSV and LaTeX."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from ..runtime.errors import UserError
from ..runtime.files import json_text
from ..runtime.options import typed
from ..runtime.outputs import OwnedFolder
from ..runtime.processes import on_main
from ..tasks.prediction_files import write_csv

Result = Mapping[str, Any]

REPORTS = ("seeds.json", "seeds.md", "seeds.csv", "seeds.tex")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


def checked_seeds(seeds: object, options: Mapping[str, object] | None = None) -> list[int]:
    numbers = typed("seeds", seeds, list[Annotated[int, Field(ge=0, lt=2**32)]])
    if not numbers or len(set(numbers)) < len(numbers):
        raise UserError("Give one or more different seeds.")
    if options and options.get("seed") is not None:
        raise UserError("Give --seed or --seeds, not both.")
    return numbers


def over_seeds(results: Mapping[int, Result]) -> dict[str, Any]:
    """`mean` and `std` have the shape of a result, and its numbers alone. With one seed, each `std` is None."""

    def summed_up(parts: list[Result], kind: str) -> dict[str, object]:
        shared = {name: [part[name] for part in parts] for name in parts[0] if all(name in part for part in parts)}
        return {
            name: summed_up(values, kind) if isinstance(values[0], Mapping) else dict(spread(values))[kind]
            for name, values in shared.items()
            if all(isinstance(value, Mapping | int | float) for value in values)
        }

    every = list(results.values())
    by_seed = {str(seed): result for seed, result in results.items()}
    return {"seeds": by_seed, "mean": summed_up(every, "mean"), "std": summed_up(every, "std")}


def train_each_seed(train: Callable[..., Result], seeds: list[int], output_dir: Path) -> dict[str, Any]:
    """`train` takes `seed` and `output_dir`, and knows a run that is finished."""
    folder, results = OwnedFolder(output_dir, "seeds"), {}
    folder.require_free(REPORTS)
    for seed in seeds:
        own, first = output_dir / f"seed-{seed}", output_dir / f"seed-{seeds[0]}"
        on_main(lambda: _share_regions(first, own, folder))  # noqa: B023
        results[seed] = train(seed=seed, output_dir=own)
    summary = over_seeds(results)
    rows = {
        name: {f"seed {seed}": result[name] for seed, result in results.items()}
        | {"mean": spread([result[name] for result in results.values()])}
        for name in summary["mean"]
    }

    def write() -> None:
        with folder.draft() as draft:
            (draft / "seeds.json").write_text(json_text(summary), "utf-8")
            (draft / "seeds.md").write_text((table := ResultTable("Figure", rows, ".4g")).markdown(), "utf-8")
            write_tables([table], draft / "seeds")
            folder.install(draft)

    on_main(write)
    return summary


def _share_regions(first: Path, other: Path, folder: OwnedFolder) -> None:
    """Photos are extracted for the first seed alone."""
    if (first / "regions").is_dir() and not other.exists():
        with folder.draft() as draft:
            shutil.copytree(first / "regions", draft / "run" / "regions")
            (draft / "run").rename(other)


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
