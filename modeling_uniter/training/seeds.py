"""One run for each of several seeds, and their mean and spread."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..runtime.errors import UserError
from ..runtime.files import json_text
from ..runtime.options import typed
from ..runtime.outputs import OwnedFolder
from ..runtime.processes import on_main
from .result_tables import ResultTable, spread, write_tables

Result = Mapping[str, Any]

REPORTS = ("seeds.json", "seeds.md", "seeds.csv", "seeds.tex")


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
