"""The rows of the paper's comparisons, and a study file: the model, data and recipes that they and the user's share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow.compute as pc

from ..checkpoints.starter import TEXT_MODEL
from ..inference.inputs import RegionsLike, open_regions
from ..model.configuration_uniter import REASONING_HEADS
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.options import Options, one_of, read_options, typed_options
from ..tasks.pretrain import OBJECTIVES, parse_mix
from ..tasks.registry import TASKS
from ..training.arguments import beside, checked_options, override, read_recipe

PRETRAINING = "Pre-training"
META_SUM = "meta_sum"
META_SUM_TASKS = ("vqa", "retrieval", "nlvr2", "referring")
_RATIOS = {"itm": 2, "mlm": 2, "mrfr": 1, "mrc": 1, "mrc_kl": 1}
_ALL = "mlm itm mrc_kl mrfr"
CORPORA = ("in_domain", "out_of_domain")
SCENES = "scenes"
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
    name: str, objectives: str, wra: bool = False, joint: bool = False, corpora: tuple[str, ...] = ("in_domain",)
) -> Stage:
    mix = {objective: _RATIOS[objective] for objective in objectives.split()}
    return Stage(
        name, "pretrain", {"objectives": mix, "wra_weight": 0.1 if wra else 0, "joint_masking": joint}, corpora
    )


_FULL = _pretraining("full", _ALL, wra=True)
_SECOND = Stage("second-stage", "vcr-pretrain")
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
    (_pretraining("out-of-domain", _ALL, wra=True, corpora=("out_of_domain",)), 396.91),
    (_pretraining("both-domains", _ALL, wra=True, corpora=("in_domain", "out_of_domain")), 405.24),
)
_VCR_STAGES = (
    ("vcr-neither", 53.52, ()),
    ("vcr-first", 54.94, (_FULL,)),
    ("vcr-second", 55.60, (_SECOND,)),
    ("vcr-both", 57.76, (_FULL, _SECOND)),
)

ROWS: dict[str, Row] = {
    "none": Row(PRETRAINING, 314.34, untrained=True),
    "text-only": Row(PRETRAINING, 346.24),
    **{stage.name: Row(PRETRAINING, paper, (stage,)) for stage, paper in _PRETRAININGS},
    **{
        f"nlvr2-{head}": Row("NLVR2", paper, (_FULL,), (Stage(f"nlvr2-{head}", "nlvr2", {"reasoning_head": head}),))
        for head, paper in zip(REASONING_HEADS, (73.03, 75.85, 77.18), strict=True)
    },
    **{name: Row("VCR", paper, stages, (Stage("vcr", "vcr"),)) for name, paper, stages in _VCR_STAGES},
}


class Finding(NamedTuple):
    claim: str
    better: str
    worse: str


FINDINGS = (
    Finding("A text model beats random weights", "text-only", "none"),
    Finding("Pre-training beats a text model", "full", "text-only"),
    Finding("MLM with ITM beats ITM", "mlm-itm", "itm"),
    Finding("MLM with ITM beats MLM", "mlm-itm", "mlm"),
    Finding("The full set beats MLM with ITM", "full", "mlm-itm"),
    Finding("Soft region labels beat hard ones", "mlm-itm-mrc-kl", "mlm-itm-mrc"),
    Finding("MRFR adds to MRC-kl", "no-wra", "mlm-itm-mrc-kl"),
    Finding("WRA helps", "full", "no-wra"),
    Finding("Conditional masking beats joint masking", "no-wra", "joint-masking"),
    Finding("In-domain data beats out-of-domain data", "full", "out-of-domain"),
    Finding("Both kinds of data beat in-domain data", "both-domains", "full"),
    Finding("NLVR2: pair beats triplet", "nlvr2-pair", "nlvr2-triplet"),
    Finding("NLVR2: bi-attention adds to pair", "nlvr2-pair-biattn", "nlvr2-pair"),
    Finding("VCR: the first stage helps", "vcr-first", "vcr-neither"),
    Finding("VCR: the second stage adds to it", "vcr-both", "vcr-first"),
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
    entries: dict[str, Any]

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

    @property
    def model(self) -> str:
        return self.entries.get("model", TEXT_MODEL)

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
        if name in (*ROWS, *TASKS, "model", "untrained", "second-stage") or not re.fullmatch(
            r"[a-z0-9][a-z0-9.-]{0,59}", name
        ):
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
