"""`uniter ablate` as a function."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accelerate import PartialState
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
from ..training.seeds import checked_seeds
from .report import REPORTS, Scores, Summary, adopt_report, summarise, write_report
from .rows import ROWS, Row, Stage
from .scene_study import prepare_scene_study
from .study import SCENES, Study

logger = logging.getLogger(__name__)

OWNER = "ablate"
ORIGIN = "origin.json"  # the digest of the text model that an untrained copy has the shape of


def run_ablation(
    study: PathLike, output_dir: PathLike, *, rows: Sequence[str] | None = None, seeds: Sequence[int] = (0, 1, 2)
) -> Summary:
    """Train rows of the paper's ablations. Calling it again resumes, and other rows or seeds reuse finished runs.

    Args:
        study: A study file, as in docs/studies.md, or "scenes" for drawn scenes.
        output_dir: It gets the runs, and `ablation` as `.md`, `.csv`, `.tex`, `.png` and `.json`.
        rows: By default the study's own with their rivals or, if it has none, all that it has data for.
        seeds: Each row is trained once with each.
    """
    numbers = checked_seeds(seeds)
    PartialState()  # joins the processes of a launch
    folder = OwnedFolder(Path(output_dir).absolute(), OWNER)
    on_main(lambda: adopt_report(folder))
    folder.require_free(REPORTS)

    def scenes() -> Path:
        return on_main(lambda: prepare_scene_study(OwnedFolder(folder.path / SCENES, OWNER)))

    plan = Study.read(scenes() if study == SCENES else study, scenes)
    scores: Scores = {name: [] for name in plan.choose_rows(typed("rows", rows, list[str] | None))}
    plan.require_runnable(list(scores))
    for seed in numbers:
        runs = _Runs(plan, seed, folder.path / f"seed-{seed}")
        for name in scores:
            logger.info("Row %s, seed %d.", name, seed)
            scores[name].append(runs.scores(name))
    summary = summarise(scores, numbers, plan.rows)
    on_main(lambda: write_report(summary, folder))
    return summary


@dataclass
class _Runs:
    """One seed's runs. Each one's folder lies in that of the run it starts from, so rows share their common stages."""

    study: Study
    seed: int
    root: Path
    results: dict[Path, dict] = field(default_factory=dict)

    def scores(self, name: str) -> dict[str, float]:
        row = self.study.rows[name]
        model, folder = row.model or self.study.model, self.root if name in ROWS or row.stages else self.root / name
        if row.untrained:
            folder /= "untrained"
            model = on_main(lambda: self._untrained_copy(OwnedFolder(folder / "model", OWNER)))
        for stage in row.stages:
            folder /= stage.name
            self._train(row, stage, model, folder, scored=False)
            model = str(folder / "model")
        scores: dict[str, float] = {}
        for stage in self.study.scored(row):
            scores |= get_task(stage.task).headline(self._train(row, stage, model, folder / stage.name, scored=True))
        return scores

    def _train(self, row: Row, stage: Stage, model: str, folder: Path, scored: bool) -> dict:
        """`train_model` knows a finished run by the content of its start and data, and returns its figures."""
        if folder not in self.results:
            given: Options = {"regions": self.study.regions(row), "recipe": self.study.recipe(stage, scored)}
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
