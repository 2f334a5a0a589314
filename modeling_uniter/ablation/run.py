"""`uniter ablate` as a function."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer, set_seed

from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json, write_json
from ..tasks.registry import get_task
from ..training.run import train_model
from .report import Scores, summarise, write_report
from .rows import ROWS, Row, Stage
from .scene_study import prepare_scene_study
from .study import Study

logger = logging.getLogger(__name__)


def run_ablation(
    study: PathLike, output_dir: PathLike, *, rows: Sequence[str] | None = None, seeds: Sequence[int] = (0, 1, 2)
) -> dict[str, Any]:
    """Train rows of the paper's ablations, and write `ablation.md`, `ablation.png` and `ablation.json`.

    Calling it again continues where it stopped, and other rows or seeds reuse the finished runs.

    Args:
        study: A study file, as in docs/ablation.md, or "scenes" for drawn scenes.
        rows: By default, all that the study has data for.
    """
    if not seeds or min(seeds) < 0 or len(set(seeds)) < len(seeds):
        raise UserError("Give one or more different seeds, none below 0.")
    folder = Path(output_dir).absolute()
    with PartialState().main_process_first():
        plan = Study.read(prepare_scene_study(folder / "scenes") if study == "scenes" else study)
    names = plan.choose_rows(None if rows is None else list(rows))
    for row in map(ROWS.__getitem__, names):  # a mistake must not wait for days of training to show
        for stage in (*row.stages, *plan.scored(row)):
            plan.recipe(stage, scored=stage in row.scored)
    scores: Scores = {name: [] for name in names}
    for seed in seeds:
        for name in names:
            logger.info("Row %s, seed %d.", name, seed)
            scores[name].append(_run_row(plan, ROWS[name], seed, folder / f"seed-{seed}"))
    summary = {"seeds": list(seeds)} | summarise(scores)
    if PartialState().is_main_process:
        write_report(summary, folder)
    return summary


def _run_row(study: Study, row: Row, seed: int, folder: Path) -> dict[str, float]:
    """A run's folder lies in that of the run it starts from, so rows share their common stages."""
    model = study.model
    if row.untrained:
        folder = folder / "untrained"
        with PartialState().main_process_first():
            model = _untrained_copy(model, seed, folder / "model")
    for stage in row.stages:
        folder = folder / stage.name
        _train_once(study, stage, model, seed, folder, scored=False)
        model = str(folder / "model")
    scores: dict[str, float] = {}
    for stage in study.scored(row):
        metrics = _train_once(study, stage, model, seed, folder / stage.name, scored=True)
        scores |= get_task(stage.task).headline(metrics)
    return scores


def _train_once(study: Study, stage: Stage, model: str, seed: int, folder: Path, scored: bool) -> dict[str, Any]:
    recipe, output = study.recipe(stage, scored), folder / "model"
    record = {"text_model": study.model, "regions": study.entries.get("regions"), "recipe": recipe}
    if (folder / "recipe.json").exists() and read_json(folder / "recipe.json") != record:
        raise UserError(f"{folder} was run with other settings. Restore them, or remove that folder to run it again.")
    if (output / "results.json").exists():
        return read_json(output / "results.json")
    start: dict[str, Any] = {"model": model, "seed": seed, "resume_from_checkpoint": True, "overwrite": True}
    PartialState().wait_for_everyone()
    if PartialState().is_main_process:
        write_json(folder / "recipe.json", record)
    try:
        return train_model(stage.task, regions=record["regions"], recipe=recipe, output_dir=output, **start)
    except (ValueError, FileNotFoundError):
        if not any(output.glob("checkpoint-*")):  # nothing was trained, so the corrected study may use the folder
            (folder / "recipe.json").unlink(missing_ok=True)
        raise


def _untrained_copy(model: str, seed: int, folder: Path) -> str:
    if not (folder / "tokenizer.json").exists():
        set_seed(seed)
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(model, trust_remote_code=False).save_pretrained(folder)
    return str(folder)
