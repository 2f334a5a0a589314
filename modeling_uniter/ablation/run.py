"""`uniter ablate`: the paper's comparisons, a study file, its runs and their report, and a study on drawn scenes."""

import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc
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
from ..checkpoints.starter import TEXT_MODEL
from ..data.extraction import save_regions
from ..data.table_files import json_lines
from ..inference.opening import RegionsLike, open_regions
from ..processing.extractor_base import load_extractor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import OwnedFolder, PathLike, json_text, read_json
from ..runtime.options import Options, one_of, read_options, typed, typed_options
from ..runtime.processes import on_main
from ..sentences.scenes import FORMS, draw_scenes
from ..tasks.pretrain import OBJECTIVES, parse_mix
from ..tasks.registry import TASKS, get_task
from ..training.arguments import UniterTrainingArguments, beside, checked_options, override, read_recipe
from ..training.demo import save_tiny_bert
from ..training.reporting import Cell, ResultTable, Spread, checked_seeds, spread, write_tables
from ..training.run import train_model
from ..training.run_folder import OtherRun

logger = logging.getLogger(__name__)

Scores = dict[str, list[dict[str, float]]]  # for each row, each seed's scores
SUMMARY, TABLES, PLOT, *_ = REPORTS = tuple(f"ablation.{kind}" for kind in ("json", "md", "png", "csv", "tex"))
Rows = dict[str, dict[str, Spread]]  # each row's figures
OWNER = "ablate"
ORIGIN = "origin.json"  # the digest of the text model that an untrained copy has the shape of
SCENES, STUDY = "scenes", "study.yaml"  # the built-in study, and its file
SCENE_COUNT, TEXT_STEPS = 1000, 300
DETECTOR_LEAD = 3.0  # of the true class's logit, under noise of deviation 1: right about 95 times in 100

PRETRAINING, META_SUM = "Pre-training", "meta_sum"
META_SUM_TASKS = ("vqa", "retrieval", "nlvr2", "referring")
_RATIOS = {"itm": 2, "mlm": 2, "mrfr": 1, "mrc": 1, "mrc_kl": 1}
_ALL = "mlm itm mrc_kl mrfr"
WRA = 0.1  # the weight of word-region alignment, where a row has it
CORPORA = ("in_domain", "out_of_domain")
_ROW_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,59}")  # it names a folder
NOT_SUMMED = ("pretrain", "vcr-pretrain", "vcr")  # the last has a comparison of its own


@dataclass(frozen=True)
class Stage:
    """One training run. Rows that begin with the same stages share them."""

    name: str
    task: str
    options: Mapping[str, object] = field(default_factory=dict)
    corpora: tuple[str, ...] = ()  # the study's entries that it trains on, instead of the task's own


@dataclass(frozen=True)
class Row:
    comparison: str
    paper: float | None  # the paper's Meta-Sum, NLVR2 dev accuracy or Q→AR
    stages: tuple[Stage, ...] = ()
    scored: tuple[Stage, ...] = ()  # by default, each of the study's tasks
    untrained: bool = False  # start from random weights instead of the text model's
    model: str | None = None  # in place of the study's
    regions: object = None  # likewise
    against: str | None = None  # the row that one of the user's is to beat


def _pretraining(
    name: str, objectives: str, wra: float = 0, joint: bool = False, corpora: tuple[str, ...] = CORPORA[:1]
) -> Stage:
    mix = {objective: _RATIOS[objective] for objective in objectives.split()}
    return Stage(name, "pretrain", {"objectives": mix, "wra_weight": wra, "joint_masking": joint}, corpora)


def _nlvr2(head: str, paper: float) -> Row:
    return Row("NLVR2", paper, (_FULL,), (Stage(f"nlvr2-{head}", "nlvr2", {"reasoning_head": head}),))


_FULL = _pretraining("full", _ALL, WRA)
_SECOND, _VCR = Stage("second-stage", "vcr-pretrain"), Stage("vcr", "vcr")
_PRETRAININGS = (
    (_pretraining("mrfr", "mrfr"), 344.66),
    (_pretraining("itm", "itm"), 385.29),
    (_pretraining("mlm", "mlm"), 386.10),
    (_pretraining("mlm-itm", "mlm itm"), 393.04),
    (_pretraining("mlm-itm-mrc", "mlm itm mrc"), 393.97),
    (_pretraining("mlm-itm-mrfr", "mlm itm mrfr"), 396.24),
    (_pretraining("mlm-itm-mrc-kl", "mlm itm mrc_kl"), 397.09),
    (_pretraining("no-wra", _ALL), 399.97),
    (_FULL, 400.93),
    (_pretraining("joint-masking", _ALL, joint=True), 396.51),
    (_pretraining("out-of-domain", _ALL, WRA, corpora=("out_of_domain",)), 396.91),
    (_pretraining("both-domains", _ALL, WRA, corpora=CORPORA), 405.24),
)
ROWS: dict[str, Row] = {
    "none": Row(PRETRAINING, 314.34, untrained=True),
    "text-only": Row(PRETRAINING, 346.24),
    **{stage.name: Row(PRETRAINING, paper, (stage,)) for stage, paper in _PRETRAININGS},
    "nlvr2-triplet": _nlvr2("triplet", 73.03),
    "nlvr2-pair": _nlvr2("pair", 75.85),
    "nlvr2-pair-biattn": _nlvr2("pair-biattn", 77.18),
    "vcr-neither": Row("VCR", 53.52, (), (_VCR,)),
    "vcr-first": Row("VCR", 54.94, (_FULL,), (_VCR,)),
    "vcr-second": Row("VCR", 55.60, (_SECOND,), (_VCR,)),
    "vcr-both": Row("VCR", 57.76, (_FULL, _SECOND), (_VCR,)),
}
# Each claim, the row that it says is better, and the worse one.
FINDINGS = (
    ("A text model beats random weights", "text-only", "none"),
    ("Pre-training beats a text model", "full", "text-only"),
    ("MLM with ITM beats ITM", "mlm-itm", "itm"),
    ("MLM with ITM beats MLM", "mlm-itm", "mlm"),
    ("The full set beats MLM with ITM", "full", "mlm-itm"),
    ("Soft region labels beat hard ones", "mlm-itm-mrc-kl", "mlm-itm-mrc"),
    ("MRFR adds to MRC-kl", "no-wra", "mlm-itm-mrc-kl"),
    ("WRA helps", "full", "no-wra"),
    ("Conditional masking beats joint masking", "no-wra", "joint-masking"),
    ("In-domain data beats out-of-domain data", "full", "out-of-domain"),
    ("Both kinds of data beat in-domain data", "both-domains", "full"),
    ("NLVR2: pair beats triplet", "nlvr2-pair", "nlvr2-triplet"),
    ("NLVR2: bi-attention adds to pair", "nlvr2-pair-biattn", "nlvr2-pair"),
    ("VCR: the first stage helps", "vcr-first", "vcr-neither"),
    ("VCR: the second stage adds to it", "vcr-both", "vcr-first"),
)


def _by_name(entries: Options, kinds: Mapping[str, object], origin: str) -> Options:
    """Checked, with an entry for each task allowed."""
    tasks = {name.replace("-", "_"): name for name in TASKS}
    typed = typed_options(
        entries, {"model": str, "regions": str | list[str], **kinds} | dict.fromkeys(tasks, dict), origin
    )
    return {tasks.get(name, name): value for name, value in typed.items() if value is not None}


def row_name(name: object) -> str:
    return str(name).lower().replace("_", "-")


@dataclass
class Study:
    origin: str
    entries: Options

    @classmethod
    def read(cls, path: PathLike, scenes: Callable[[], Path] | None = None) -> Self:
        """`scenes` makes the built-in study, for a file that extends it."""
        if not Path(path).is_file():
            raise FileNotFoundError(f"The study '{path}' is neither a file nor '{SCENES}'.")
        kinds = {"rows": dict[str, dict | None], "tasks": list[str], "extends": one_of(SCENES)}
        written = beside(Path(path).absolute().parent, read_options(Path(path)))
        entries = _by_name(written, kinds | dict.fromkeys(CORPORA, list[dict]), str(path))
        if entries.pop("extends", None) and scenes:
            base = cls.read(file := scenes()).entries
            own = beside(file.parent, entries)
            entries = base | {
                name: override(base[name], its) if name in TASKS.keys() & base else its for name, its in own.items()
            }
        return cls(str(path), entries)

    @cached_property
    def tasks(self) -> list[str]:
        """Those that the pre-training rows are scored on."""
        present = [name for name in dict.fromkeys([*META_SUM_TASKS, *TASKS]) if name in self.entries]
        named = list(map(row_name, self.entries.get("tasks", [])))
        if unknown := [name for name in named if name not in present or name.endswith("pretrain")]:
            raise UserError(f"{self.origin}: `tasks` names {unknown[0]}, which has no entry to be scored by.")
        return named or [name for name in present if name not in NOT_SUMMED]

    @cached_property
    def rows(self) -> dict[str, Row]:
        """The paper's, and then the user's."""
        own = {row_name(name): entry or {} for name, entry in self.entries.get("rows", {}).items()}
        return ROWS | {name: self._own_row(name, entry, {*ROWS, *own}) for name, entry in own.items()}

    def _own_row(self, name: str, written: Options, names: set[str]) -> Row:
        origin = f"{self.origin}, row {name}"
        if name in (*ROWS, *TASKS, "model", "untrained", _SECOND.name) or not _ROW_NAME.fullmatch(name):
            raise UserError(f"{origin}: give it a name that is not taken, of letters, digits and hyphens.")
        entry = _by_name(written, {"against": str}, origin)
        if (against := entry.get("against") and row_name(entry["against"])) and against not in names - {name}:
            raise UserError(f"{origin}: `against` must name another row, not '{against}'.")
        if against in ROWS and ROWS[against].comparison != PRETRAINING:
            raise UserError(f"{origin}: {against} is scored on another task, so the two cannot be compared.")
        if unused := sorted(entry.keys() & TASKS.keys() - {"pretrain", *self.tasks}):
            raise UserError(
                f"{origin}: the study does not score {unused[0]}. Give it an entry, and list it in any `tasks`."
            )
        options = {task: checked_options(entry.get(task, {}), origin, task) for task in ("pretrain", *self.tasks)}
        corpora = () if "corpora" in options["pretrain"] else CORPORA[:1]
        stages = (Stage(name, "pretrain", options["pretrain"], corpora),) * ("pretrain" in entry)
        scored = tuple(Stage(task, task, options[task]) for task in self.tasks)
        return Row(PRETRAINING, None, stages, scored, False, entry.get("model"), entry.get("regions"), against)

    def scored(self, row: Row) -> list[Stage]:
        stages = row.scored or [Stage(task, task) for task in self.tasks]
        return [stage for stage in stages if stage.task in self.entries]

    def lacking(self, row: Row) -> list[str]:
        """The entries that a row needs and the study does not have."""
        stages = (stage for stage in row.stages if "corpora" not in stage.options)
        needed = [name for stage in stages for name in stage.corpora or [stage.task]]
        unscored = [] if self.scored(row) else [" or ".join([stage.task for stage in row.scored] or META_SUM_TASKS)]
        return [name for name in needed if name not in self.entries] + unscored

    def choose_rows(self, names: list[str] | None) -> list[str]:
        """The named rows, in order. By default the user's with their rivals, or else all that there is data for."""
        own = [name for key, row in self.rows.items() if key not in ROWS for name in (key, row.against) if name]
        possible = [name for name, row in ROWS.items() if not self.lacking(row)]
        wanted = list(map(row_name, names or own or possible or ROWS))
        for name in wanted:
            if name not in self.rows:
                raise UserError(f"There is no row '{name}'. Choose from {', '.join(self.rows)}.")
            if lacking := self.lacking(self.rows[name]):
                raise UserError(f"{self.origin}: the row {name} needs an entry for {' and '.join(lacking)}.")
        return [name for name in self.rows if name in wanted]

    def require_runnable(self, names: list[str]) -> None:
        """A mistake must not wait for days of training to show, nor a row run without one of its objectives."""
        faults = {}
        for name in names:
            row = self.rows[name]
            for stage in self.scored(row):
                self.recipe(stage, scored=True)
            for stage in row.stages:
                if fault := self._lost_objective(self.recipe(stage, scored=False), self.regions(row)):
                    faults[name] = fault
        if faults:
            others = " ".join(name for name in names if name not in faults)
            raise UserError(
                f"{self.origin}: {next(iter(faults.values()))}, so these rows cannot run: {', '.join(faults)}. Extract "
                f"with a detector, or choose others{others and f', as with --rows {others}'}."
            )

    def _lost_objective(self, recipe: Options, regions: RegionsLike) -> str | None:
        for corpus in recipe["corpora"]:
            mix = corpus.get("mix") or recipe.get("objectives")
            if needy := [name for name in (parse_mix(mix) if mix else ()) if OBJECTIVES[name].needs_class_probs]:
                stores = open_regions(corpus.get("regions") or regions), open_regions(corpus.get("extra_regions"))
                if stores[0] and not any(pc.any(one.catalog["has_class_probs"]).as_py() for one in stores if one):
                    return f"{needy[0]} needs class probabilities, which {stores[0].name} does not have"
        return None

    def regions(self, row: Row) -> Any:
        return row.regions or self.entries.get("regions")

    def model(self, row: Row) -> str:
        return row.model or self.entries.get("model", TEXT_MODEL)

    def recipe(self, stage: Stage, scored: bool) -> Options:
        """The stage's whole recipe. It builds on the paper's, since `laptop` has additions that the paper lacks."""
        try:
            recipe = read_recipe(stage.task, {"extends": "base"} | self.entries.get(stage.task, {}))
        except UserError as error:
            raise UserError(f"{self.origin}, under `{stage.task}`: {error}") from error
        if stage.corpora:
            recipe["corpora"] = [corpus for name in stage.corpora for corpus in self.entries[name]]
        recipe = override(recipe, stage.options)
        for needed in ("corpora", "validation_sets")[: 1 + scored]:
            if not recipe.get(needed):
                raise UserError(f"{self.origin}: `{stage.task}` needs `{needed}`, a list of tables with their splits.")
        if scored and len(recipe["validation_sets"]) > 1:
            raise UserError(f"{self.origin}: `{stage.task}` must have one entry in `validation_sets`.")
        # A state chosen by the set that then scores it would flatter the row.
        last_state = {} if recipe.get("metric_for_best_model") else {"load_best_model_at_end": False}
        return last_state | recipe | {"extends": None}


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
    rows, findings = {}, []
    for name, runs in scores.items():
        if known[name].comparison == PRETRAINING:
            runs = [{META_SUM: sum(run.values())} | run for run in runs]
        rows[name] = {figure: spread([run[figure] for run in runs]) for figure in runs[0]}
    own = [(f"{name} beats {row.against}", name, row.against) for name, row in known.items() if row.against]
    for claim, better, worse in (*FINDINGS, *own):
        if better in rows and worse in rows:
            gain = spread(np.subtract(_compared(rows[better])["seeds"], _compared(rows[worse])["seeds"]).tolist())
            high, low = known[better].paper, known[worse].paper
            paper = round(high - low, 2) if high and low else None
            findings.append(Gain(claim=claim, rows=[better, worse], paper=paper, verdict=_verdict(gain), **gain))
    return Summary(seeds=seeds, rows=rows, findings=findings)


def _compared(figures: dict[str, Spread]) -> Spread:
    """A row is compared by its first figure."""
    return next(iter(figures.values()))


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
        for place, figures in enumerate(map(_compared, rows.values())):
            panel.errorbar(figures["mean"], place, xerr=figures["std"], fmt="o", color="tab:blue", capsize=3)
            panel.plot(figures["seeds"], [place] * len(figures["seeds"]), "|", color="black")
        panel.set(yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5), title=title)
        panel.set_xlabel(f"{next(chain(*rows.values()))}: mean, standard deviation and each seed")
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
        model, folder = self.study.model(row), self.root if name in ROWS or row.stages else self.root / name
        if row.untrained:
            folder /= "untrained"
            model = on_main(lambda: self._untrained_copy(self.study.model(row), OwnedFolder(folder / "model", OWNER)))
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
            regions, recipe = self.study.regions(row), self.study.recipe(stage, scored)
            try:
                self.results[folder] = train_model(
                    stage.task, model=model, regions=regions, recipe=recipe, seed=self.seed, output_dir=folder / "model"
                )
            except OtherRun as error:
                raise UserError(
                    f"{folder} was run with other settings or data: it differs in {', '.join(error.changed)}. Restore "
                    f"them, choose another --output-dir, or remove that folder to run it again."
                ) from error
        return self.results[folder]

    def _untrained_copy(self, model: str, folder: OwnedFolder) -> str:
        origin = {"text_model": read_checkpoint(model).digest()}
        if not (folder.owns(ORIGIN) and read_json(folder.path / ORIGIN) == origin):
            with folder.draft() as draft:
                set_seed(self.seed)
                config = AutoConfig.from_pretrained(model, trust_remote_code=False)
                AutoModelForMaskedLM.from_config(config).save_pretrained(draft)
                AutoTokenizer.from_pretrained(model, trust_remote_code=False).save_pretrained(draft)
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
