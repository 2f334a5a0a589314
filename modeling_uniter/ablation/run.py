"""`uniter ablate` as a function: its runs, their report, and the data of its built-in study on drawn scenes."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from accelerate import PartialState
from matplotlib.figure import Figure
from pydantic import TypeAdapter, ValidationError
from scipy import stats
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    set_seed,
)
from typing_extensions import TypedDict

from ..checkpoints.loading import read_checkpoint
from ..data.extraction import save_regions
from ..data.table_files import json_lines
from ..processing.extractor_base import load_extractor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import OwnedFolder, PathLike, json_text, read_json
from ..runtime.options import Options, typed
from ..runtime.processes import on_main
from ..sentences.scenes import FORMS, draw_scenes
from ..tasks.registry import get_task
from ..training.arguments import UniterTrainingArguments
from ..training.demo import save_tiny_bert
from ..training.reporting import Cell, ResultTable, Spread, checked_seeds, spread, write_tables
from ..training.run import train_model
from ..training.run_folder import OtherRun
from .study import FINDINGS, META_SUM, PRETRAINING, ROWS, SCENES, Finding, Row, Stage, Study

logger = logging.getLogger(__name__)

T = TypeVar("T")
Scores = dict[str, list[dict[str, float]]]  # for each row, each seed's scores
SUMMARY, TABLES, PLOT, *_ = REPORTS = tuple(f"ablation.{kind}" for kind in ("json", "md", "png", "csv", "tex"))
Rows = dict[str, dict[str, Spread]]  # each row's figures
OWNER = "ablate"
ORIGIN = "origin.json"  # the digest of the text model that an untrained copy has the shape of
STUDY = "study.yaml"
SCENE_COUNT, TEXT_STEPS = 1000, 300
DETECTOR_LEAD = 3.0  # of the true class's logit, under noise of deviation 1: right about 95 times in 100


class Gain(Spread):
    claim: str
    rows: list[str]
    paper: float | None
    verdict: str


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
