"""A study file: the text model, the data and the recipes that every row of an ablation shares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..fitting.starting import DEFAULT_MODEL
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..tasks.registry import TASKS
from ..training.recipes import read_options_file, read_recipe
from .rows import ROWS, Row, Stage

CORPORA = ("in_domain", "out_of_domain")


@dataclass
class Study:
    origin: str
    entries: dict[str, Any]

    @classmethod
    def read(cls, path: PathLike) -> Self:
        if not Path(path).is_file():
            raise FileNotFoundError(f"The study '{path}' is neither a file nor 'scenes'.")
        written = read_options_file(Path(path).absolute())
        known = {name.replace("-", "_"): name for name in ("model", "regions", *CORPORA, *TASKS)}
        entries = {}
        for key, value in written.items():
            if (name := known.get(str(key).lower().replace("-", "_"))) is None:
                raise UserError(f"{path}: there is no entry `{key}`. A study has: {', '.join(known.values())}.")
            if name in TASKS and not isinstance(value, dict):
                raise UserError(f"{path}: `{key}` must be a recipe, which maps option names to values.")
            if name in CORPORA and not isinstance(value, list):
                raise UserError(f"{path}: `{key}` must be a list of corpora, such as `- table: captions.jsonl`.")
            entries[name] = value
        return cls(str(path), entries)

    @property
    def model(self) -> str:
        return self.entries.get("model", DEFAULT_MODEL)

    def scored(self, row: Row) -> list[Stage]:
        return [stage for stage in row.scored if stage.task in self.entries]

    def lacking(self, row: Row) -> list[str]:
        """The entries that a row needs and the study does not have."""
        needed = [name for stage in row.stages for name in stage.corpora or [stage.task]]
        unscored = [] if self.scored(row) else [" or ".join(stage.task for stage in row.scored)]
        return [name for name in needed if name not in self.entries] + unscored

    def choose_rows(self, names: list[str] | None) -> list[str]:
        """The named rows, checked and in the paper's order, or all that the study has data for."""
        possible = [name for name, row in ROWS.items() if not self.lacking(row)]
        wanted = [name.lower().replace("_", "-") for name in names or possible or ROWS]
        for name in wanted:
            if name not in ROWS:
                raise UserError(f"There is no row '{name}'. Choose from {', '.join(ROWS)}.")
            if lacking := self.lacking(ROWS[name]):
                raise UserError(f"{self.origin}: the row {name} needs an entry for {' and '.join(lacking)}.")
        return [name for name in ROWS if name in wanted]

    def recipe(self, stage: Stage, scored: bool) -> dict[str, Any]:
        """The stage's whole recipe. It builds on the paper's, since `laptop` has additions that the paper lacks."""
        try:
            recipe = read_recipe(stage.task, {"extends": "base"} | self.entries.get(stage.task, {}))
        except ValueError as error:
            raise UserError(f"{self.origin}, under `{stage.task}`: {error}") from error
        if stage.corpora:
            recipe["corpora"] = [corpus for name in stage.corpora for corpus in self.entries[name]]
        for needed in ("corpora", "validation_sets")[: 1 + scored]:
            if not recipe.get(needed):
                raise UserError(f"{self.origin}: `{stage.task}` needs `{needed}`, a list of tables with their splits.")
        if scored and len(recipe["validation_sets"]) > 1:
            raise UserError(f"{self.origin}: `{stage.task}` must have one entry in `validation_sets`.")
        return recipe | dict(stage.options) | {"extends": None}
