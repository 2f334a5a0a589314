"""`uniter ablate` as a function."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accelerate import PartialState
from pydantic import NonNegativeInt
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer, set_seed

from ..checkpoints.loading import read_checkpoint
from ..runtime.errors import UserError
from ..runtime.files import PathLike, json_text, read_json
from ..runtime.options import Options, typed
from ..runtime.outputs import OwnedFolder
from ..runtime.processes import on_main
from ..tasks.registry import get_task
from ..training.run import train_model
from ..training.run_identity import OtherRun
from .report import REPORTS, Scores, Summary, adopt_report, summarise, write_report
from .rows import ROWS, Row, Stage
from .scene_study import prepare_scene_study
from .study import Study

logger = logging.getLogger(__name__)

OWNER = "ablate"
ORIGIN = "origin.json"  # the digest of the text model that an untrained copy has the shape of


def run_ablation(
    study: PathLike, output_dir: PathLike, *, rows: Sequence[str] | None = None, seeds: Sequence[int] = (0, 1, 2)
) -> Summary:
    """Train rows of the paper's ablations. Calling it again resumes, and other rows or seeds reuse finished runs.

    Args:
        study: A study file, as in docs/studies.md, or "scenes" for drawn scenes.
        output_dir: It gets the runs, and `ablation.md`, `ablation.png` and `ablation.json`.
        rows: By default, all that the study has data for.
        seeds: Each row is trained once with each.
    """
    numbers = typed("seeds", seeds, list[NonNegativeInt])
    if not numbers or len(set(numbers)) < len(numbers):
        raise UserError("Give one or more different seeds.")
    PartialState()  # joins the processes of a launch
    folder = OwnedFolder(Path(output_dir).absolute(), OWNER)
    on_main(lambda: adopt_report(folder))
    folder.require_free(REPORTS)
    if study == "scenes":
        study = on_main(lambda: prepare_scene_study(OwnedFolder(folder.path / "scenes", OWNER)))
    plan = Study.read(study)
    scores: Scores = {name: [] for name in plan.choose_rows(typed("rows", rows, list[str] | None))}
    for row in map(ROWS.__getitem__, scores):  # a mistake must not wait for days of training to show
        for stage in (*row.stages, *plan.scored(row)):
            plan.recipe(stage, scored=stage in row.scored)
    for seed in numbers:
        runs = _Runs(plan, seed, folder.path / f"seed-{seed}")
        for name in scores:
            logger.info("Row %s, seed %d.", name, seed)
            scores[name].append(runs.scores(ROWS[name]))
    summary = summarise(scores, numbers)
    on_main(lambda: write_report(summary, folder))
    return summary


@dataclass
class _Runs:
    """One seed's runs. Each one's folder lies in that of the run it starts from, so rows share their common stages."""

    study: Study
    seed: int
    root: Path
    results: dict[Path, dict] = field(default_factory=dict)

    def scores(self, row: Row) -> dict[str, float]:
        model, folder = self.study.model, self.root
        if row.untrained:
            folder /= "untrained"
            model = on_main(lambda: self._untrained_copy(OwnedFolder(folder / "model", OWNER)))
        for stage in row.stages:
            folder /= stage.name
            self._train(stage, model, folder, scored=False)
            model = str(folder / "model")
        scores: dict[str, float] = {}
        for stage in self.study.scored(row):
            scores |= get_task(stage.task).headline(self._train(stage, model, folder / stage.name, scored=True))
        return scores

    def _train(self, stage: Stage, model: str, folder: Path, scored: bool) -> dict:
        """`train_model` knows a finished run by the content of its start and data, and returns its figures."""
        if folder not in self.results:
            given: Options = {"regions": self.study.entries.get("regions"), "recipe": self.study.recipe(stage, scored)}
            try:
                result = train_model(stage.task, model=model, seed=self.seed, output_dir=folder / "model", **given)
            except OtherRun as error:
                raise UserError(
                    f"{folder} was run with other settings or data: it differs in {', '.join(error.changed)}. Restore "
                    f"them, choose another --output-dir, or remove that folder to run it again."
                ) from error
            self.results[folder] = result
        return self.results[folder]

    def _untrained_copy(self, folder: OwnedFolder) -> str:
        origin = {"text_model": read_checkpoint(self.study.model).digest()}
        if not (folder.owns(ORIGIN) and read_json(folder.path / ORIGIN) == origin):
            with folder.draft() as draft:
                set_seed(self.seed)
                config = AutoConfig.from_pretrained(self.study.model, trust_remote_code=False)
                AutoModelForMaskedLM.from_config(config).save_pretrained(draft)
                AutoTokenizer.from_pretrained(self.study.model, trust_remote_code=False).save_pretrained(draft)
                (draft / ORIGIN).write_text(json_text(origin), "utf-8")
                if any(folder.path.parent.glob("*/recipe.json")):  # format 1 made the copy, and kept no record
                    folder.adopt("config.json", lambda: [file.name for file in draft.iterdir()])
                folder.install(draft, last=ORIGIN, stale=folder.recorded_files())
        return str(folder.path)
