"""The rows of the paper's three comparisons, and what it concludes from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..model.configuration_uniter import REASONING_HEADS

PRETRAINING = "Pre-training"
META_SUM = "meta_sum"
META_SUM_TASKS = ("vqa", "retrieval", "nlvr2", "referring")
_RATIOS = {"itm": 2, "mlm": 2, "mrfr": 1, "mrc": 1, "mrc_kl": 1}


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


_ALL = "mlm itm mrc_kl mrfr"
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
