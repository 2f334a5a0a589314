"""`uniter ablate` as a function, and the data of its built-in study on drawn scenes."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    set_seed,
)

from ..checkpoints.loading import read_checkpoint
from ..data.store_writer import save_regions
from ..data.table_files import json_lines
from ..processing.extractors import load_extractor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, json_text, read_json
from ..runtime.options import Options, typed
from ..runtime.outputs import OwnedFolder
from ..runtime.processes import on_main
from ..sentences.scenes import FORMS, draw_scenes
from ..tasks.registry import get_task
from ..training.arguments import UniterTrainingArguments
from ..training.demo import save_tiny_bert
from ..training.run import train_model
from ..training.run_folder import OtherRun
from ..training.seeds import checked_seeds
from .report import REPORTS, Scores, Summary, adopt_report, summarise, write_report
from .rows import ROWS, Row, Stage
from .study import SCENES, Study

logger = logging.getLogger(__name__)

OWNER = "ablate"
ORIGIN = "origin.json"  # the digest of the text model that an untrained copy has the shape of
STUDY = "study.yaml"
SCENE_COUNT, TEXT_STEPS = 1000, 300
DETECTOR_LEAD = 3.0  # of the true class's logit, under noise of deviation 1: right about 95 times in 100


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


def prepare_scene_study(folder: OwnedFolder) -> Path:
    """The study file, with everything that it names beside it. It comes last, and marks the folder as whole."""
    if not (folder.path / STUDY).exists():
        with folder.draft() as draft:
            for seed, name in enumerate(("in_domain", "out_of_domain")):
                _store_with_classes(draw_scenes(draft / name, SCENE_COUNT, seed))
            _train_text_model(draft)
            (draft / STUDY).write_bytes((resources.files(__package__) / "scenes.yaml").read_bytes())
            folder.install(draft, last=STUDY, stale=folder.recorded_files())
    return folder.path / STUDY


def _store_with_classes(scenes: Path) -> None:
    """MRC needs a detector's class probabilities, so a noisy one that tells the forms apart is simulated."""
    extractor, noise = load_extractor("pixels", cells=2), torch.Generator().manual_seed(0)
    photos: dict[str, Regions] = {path.name: extractor(path) for path in sorted((scenes / "photos").iterdir())}
    classes = {key: torch.zeros(len(regions), dtype=torch.long) for key, regions in photos.items()}
    for _, shape in json_lines(scenes / "referring.jsonl"):
        cell = photos[shape["image"]].boxes.tolist().index(shape["box"])
        classes[shape["image"]][cell] = 1 + FORMS.index(shape["text"].split()[-1])
    for key, regions in photos.items():
        logits = DETECTOR_LEAD * torch.eye(1 + len(FORMS))[classes[key]]
        regions.class_probs = (logits + torch.randn(logits.shape, generator=noise)).softmax(1)
    save_regions(photos, scenes / "store")


def _train_text_model(folder: Path) -> None:
    """The stand-in for BERT: masked words on the sentences of other scenes, without their pictures."""
    bert = save_tiny_bert(folder / "in_domain", folder / "text_model")
    tokenizer = AutoTokenizer.from_pretrained(bert)
    tables = (folder / "out_of_domain" / f"{task}.jsonl" for task in ("pretrain", "referring", "vqa", "nlvr2"))
    sentences = [tokenizer(row["text"]) for table in tables for _, row in json_lines(table)]
    with tempfile.TemporaryDirectory() as scratch:
        options = {"learning_rate": 2e-3, "per_device_train_batch_size": 64, "save_strategy": "no"}
        args = UniterTrainingArguments(scratch, max_steps=TEXT_STEPS, warmup_steps=0.1, **options)  # type: ignore[arg-type]
        model = AutoModelForMaskedLM.from_pretrained(bert)
        trainer = Trainer(model, args, DataCollatorForLanguageModeling(tokenizer), sentences)
        trainer.train()
        trainer.save_model(str(bert))
