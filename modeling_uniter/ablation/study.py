"""A study file: the text model, the data and the recipes that every row of an ablation shares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..checkpoints.starter import TEXT_MODEL
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.options import Options, typed_options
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
        tasks = {name.replace("-", "_"): name for name in TASKS}
        kinds = (
            {"model": str, "regions": str | list[str]} | dict.fromkeys(CORPORA, list[dict]) | dict.fromkeys(tasks, dict)
        )
        entries = typed_options(read_options_file(Path(path).absolute()), kinds, str(path))
        return cls(str(path), {tasks.get(name, name): value for name, value in entries.items() if value is not None})

    @property
    def model(self) -> str:
        return self.entries.get("model", TEXT_MODEL)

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

    def recipe(self, stage: Stage, scored: bool) -> Options:
        """The stage's whole recipe. It builds on the paper's, since `laptop` has additions that the paper lacks."""
        try:
            recipe = read_recipe(stage.task, {"extends": "base"} | self.entries.get(stage.task, {}))
        except UserError as error:
            raise UserError(f"{self.origin}, under `{stage.task}`: {error}") from error
        if stage.corpora:
            recipe["corpora"] = [corpus for name in stage.corpora for corpus in self.entries[name]]
        for needed in ("corpora", "validation_sets")[: 1 + scored]:
            if not recipe.get(needed):
                raise UserError(f"{self.origin}: `{stage.task}` needs `{needed}`, a list of tables with their splits.")
        if scored and len(recipe["validation_sets"]) > 1:
            raise UserError(f"{self.origin}: `{stage.task}` must have one entry in `validation_sets`.")
        # A state chosen by the set that then scores it would flatter the row.
        last_state = {} if recipe.get("metric_for_best_model") else {"load_best_model_at_end": False}
        return last_state | recipe | dict(stage.options) | {"extends": None}
