"""Pre-training on captions: the built-in objectives, their mix, and the task."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, NonNegativeInt
from torch.nn import functional
from transformers.utils import logging

from ..data.examples import Examples
from ..data.sampling import Batch, cut_by_tokens, mix
from ..data.tables import FOIL, IMAGE, TEXT, Column
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import IGNORED, UniterForPreTraining, UniterPreTrainingOutput, mean_or_zero
from ..processing.extractor_base import Registry
from ..runtime.errors import UserError
from ..runtime.options import Options, Share, one_of, option_name, typed
from .claims import Binding, Judging, Reading, Reads
from .collator import Collator
from .objective import TEXT_SWAPS, CorruptingCollator, Objective, Sums, Twin, json_column
from .running import Inputs, Network, forward, run_batches
from .task import ANCHORED_START, SHARED_COLUMNS, Judgement, Metrics, Record, Setting, Settings, Task, means_of

logger = logging.get_logger(__name__)

CAPTION_COLUMNS: tuple[Column, ...] = (IMAGE, replace(TEXT, one_example_each=True), *SHARED_COLUMNS)
IS_TRUE = Column("is_true", pa.bool_(), lambda cell: typed("is_true", cell, bool))

GROUNDING = Setting(bool, "give a text model the starter's binding of words to `aligned` regions", is_addition=True)
HARD_NEGATIVE_RATE = Setting(Share, "share of wrong photos that are look-alikes of the right one", is_addition=True)
LINEAR_STEPS = Setting(NonNegativeInt, "updates that fit the shortlist's linear path; 0 for none", is_addition=True)

VALIDATION_SEED = 0


class BuiltIn(Objective):
    """The head computes its loss, so that a checkpoint's code can do so without the package."""

    figures: ClassVar[tuple[str, ...]] = ("accuracy", "loss")
    needs_labels = False


class Matching(BuiltIn):
    name = "itm"
    lesson = "tell whether a sentence fits a photo"
    validation_rows = 2
    needs_negatives = takes_false_rows = True

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        return collator.matching_inputs(examples, batch, collator.negative_rate)

    def validation_batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        """Every pair once as it is, and once mismatched."""
        twice = Batch(np.tile(batch.indices, 2), np.tile(batch.seeds, 2))
        return collator.matching_inputs(examples, twice, np.repeat([0.0, 1.0], len(batch.indices)))

    def lengths(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> np.ndarray:
        rows, photos = collator.draw_pairs(examples, batch, collator.negative_rate)
        return collator.text_lengths(examples)[rows] + examples.catalog["num_regions"][photos]

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        """The loss is reported without the alignment term."""
        logits, truth = output["logits"], inputs["labels"]
        sums = self.loss_and_accuracy(functional.cross_entropy(logits, truth), logits.argmax(1) == truth)
        if output.wra_distance is not None:
            for name, label in (("wra_matched_distance", 1), ("wra_mismatched_distance", 0)):
                sums[name] = (float(output.wra_distance[truth == label].sum()), int((truth == label).sum()))
        return sums


class MaskedWords(BuiltIn):
    name = "mlm"
    lesson = "fill in masked words"
    needs_labels = True  # they say which tokens the logits are for

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        return collator.masked_inputs(examples, batch, words=True)

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        return self.loss_and_accuracy(
            output["loss"], output["logits"].argmax(1) == inputs["labels"][inputs["labels"] != IGNORED]
        )


class MaskedRegions(BuiltIn):
    lesson = "predict masked regions"

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        return collator.masked_inputs(examples, batch, words=False, class_probs=self.needs_class_probs)


class FeatureRegression(MaskedRegions):
    name = "mrfr"
    figures = ("loss",)

    def count_loss_terms(self, inputs: Mapping[str, torch.Tensor]) -> int:
        return int(inputs["masked_regions"].sum())

    def soft_loss(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        return mean_or_zero((student - teacher).square())


class RegionClass(MaskedRegions):
    name = "mrc"
    needs_class_probs = True

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        best_object = inputs["region_labels"][inputs["masked_regions"]][:, 1:].argmax(1) + 1
        return self.loss_and_accuracy(output["loss"], output["logits"].argmax(1) == best_object)


class RegionDistribution(MaskedRegions):
    """Its loss is a mean over classes too. The figure is the KL of a whole region."""

    name = "mrc_kl"
    needs_class_probs = True

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        logits, probs = output["logits"], inputs["region_labels"][inputs["masked_regions"]]
        return self.loss_and_accuracy(output["loss"] * logits.shape[1], logits.argmax(1) == probs.argmax(1))

    def soft_loss(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        return super().soft_loss(student, teacher, temperature) / student.shape[1]


class Contrast(BuiltIn):
    name = "itc"
    lesson = "give texts and photos vectors that match"
    needs_negatives = trains_vectors = is_addition = True

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        matches = collator.negatives(examples).is_true(batch.indices[:, None], examples.photos[batch.indices, 0])
        return collator.inputs(examples, batch.indices) | {"labels": torch.from_numpy(matches)}

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        return self.loss_and_accuracy(
            output["loss"], inputs["labels"].gather(1, output["logits"].argmax(1, keepdim=True))
        )


_OF_THE_PAPER = (Matching, MaskedWords, FeatureRegression, RegionClass, RegionDistribution)
_BUILT_IN = (*_OF_THE_PAPER, Contrast, Reading, Judging, Binding)
OBJECTIVES: Registry[Objective] = Registry("objective", {entry.name: entry() for entry in _BUILT_IN})


def _head_argument(objective: Objective) -> Inputs:
    return {"objective": objective.name if isinstance(objective, BuiltIn) else objective}


def register_objective(objective: type[Objective]) -> type[Objective]:
    """Make an objective known to pre-training's `objectives`. It also decorates.

    Args:
        objective: A subclass of `Objective`.
    """
    OBJECTIVES.add(option_name(objective.name), objective())
    return objective


def _ratios(mix: object) -> object:
    """From a mapping, a list of names, or text such as `itm=2,mlm=2,mrfr`."""
    parts = re.sub(r"\s*[=:]\s*", "=", mix).replace(",", " ").split() if isinstance(mix, str) else mix
    if isinstance(parts, list | tuple):
        pairs = [(name, ratio or 1) for name, _, ratio in (str(part).partition("=") for part in parts)]
    elif isinstance(parts, Mapping):
        pairs = list(parts.items())
    else:
        return mix
    if len(ratios := {option_name(name): str(ratio) for name, ratio in pairs}) < len(pairs):
        raise UserError("an objective is given twice")
    return ratios


def _used(ratios: dict[str, float]) -> dict[str, float]:
    for name in ratios:
        OBJECTIVES.named(name)
    if not any(ratios.values()):
        raise UserError("at least one objective needs a ratio above 0")
    return {name: ratio for name, ratio in ratios.items() if ratio}


Mix = Annotated[dict[str, NonNegativeFloat], BeforeValidator(_ratios), AfterValidator(_used)]


def parse_mix(mix: object) -> dict[str, float]:
    return typed("objectives", mix, Mix)


OBJECTIVE_SETTINGS = {
    "objectives": Setting(Mix, "objectives and their ratios, such as itm=2,mlm=2,mrfr=1,mrc_kl=1"),
    "word_mask_rate": Setting(Share, "share of words to mask"),
    "region_mask_rate": Setting(Share, "share of regions to mask"),
    "joint_masking": Setting(bool, "mask words and regions together, as in the paper's ablation"),
    "negative_rate": Setting(Share, "share of ITM pairs that are mismatched"),
    "swap": Setting(one_of(*TEXT_SWAPS), "what an ITM negative replaces: image, text or either"),
    "wra_weight": Setting(NonNegativeFloat, "weight of word-region alignment in ITM"),
    "hard_negative_rate": HARD_NEGATIVE_RATE,
    "anchored_start": ANCHORED_START,
}


@dataclass
class PreTrainingCollator(CorruptingCollator):
    """Each call draws one objective, and masks only the modality that it predicts.

    Args:
        objectives: Names with their ratios. Without class probabilities in the store, "mrc" and "mrc_kl" drop out.
    """

    objectives: Mapping[str, float] = field(default_factory=lambda: {"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1})

    def __post_init__(self) -> None:
        for name in OBJECTIVE_SETTINGS.keys() & vars(self):
            setattr(self, name, typed(name, getattr(self, name), OBJECTIVE_SETTINGS[name].kind))

    def drawn_batch(self, examples: Examples, indices: np.ndarray) -> Inputs:
        """A stock `Trainer` reports a validation loss only for batches that have both kinds of label."""
        inputs = super().drawn_batch(examples, indices)
        no_words = torch.full_like(inputs["input_ids"], IGNORED)
        no_classes = torch.empty(*inputs["region_mask"].shape, 0)
        return {"labels": no_words, "region_labels": no_classes} | inputs

    def mix(self, examples: Examples, wanted: Mapping[str, float] | None = None) -> dict[str, float]:
        ratios, store = parse_mix(wanted) if wanted else dict(self.objectives), examples.regions.name
        by_class = [name for name in ratios if OBJECTIVES[name].needs_class_probs]
        if not by_class or examples.regions.without_photos:  # there, the boxes' names serve
            return ratios
        if not examples.catalog["has_class_probs"].any():
            if len(by_class) == len(ratios):
                raise UserError(f"{by_class[0]} needs class probabilities, which {store} does not have.")
            logger.warning_once(f"{store} has no class probabilities, so {' and '.join(by_class)} is left out.")
            return {name: ratio for name, ratio in ratios.items() if name not in by_class}
        if examples.num_classes != self.config.num_region_classes:
            raise UserError(
                f"{store} has {examples.num_classes} region classes, but the model has "
                f"{self.config.num_region_classes}. Set `num_region_classes`, or leave out {by_class[0]}."
            )
        return ratios

    def objectives_of(self, names: Iterable[str]) -> list[Objective]:
        return [OBJECTIVES[name] for name in names]

    def collate(self, examples: Examples, batch: Batch, objective: str) -> Inputs:
        return OBJECTIVES[objective].batch(self, examples, batch) | _head_argument(OBJECTIVES[objective])

    def training_lengths(self, examples: Examples, batch: Batch, objective: str) -> np.ndarray:
        """The task's name in place of an objective's asks for the pairs as they are."""
        if objective == examples.task:
            return self.lengths(examples, batch.indices)
        return OBJECTIVES[objective].lengths(self, examples, batch)

    def check_training(self, examples: Examples, mix: Mapping[str, float]) -> None:
        super().check_training(examples, mix)
        if any(OBJECTIVES[name].needs_negatives for name in mix) and examples.is_empty("is_true"):
            self.require_negatives(examples)
        misled = [name for name in mix if not OBJECTIVES[name].takes_false_rows]
        row = -1 if examples.is_empty("is_true") else pc.index(examples.table["is_true"], False).as_py()
        if misled and row >= 0:
            raise UserError(
                f"{examples.where(row)} is false, and {misled[0]} would learn it as true. "
                f"Give this table --objectives itm."
            )


class PreTraining(Task):
    name = "pretrain"
    columns = (*CAPTION_COLUMNS, FOIL, json_column("twin", Twin), IS_TRUE, json_column("claims", Reads))
    model_class = UniterForPreTraining
    collator_class = PreTrainingCollator
    settings: ClassVar[Mapping[str, Setting]] = OBJECTIVE_SETTINGS | {
        "linear_steps": LINEAR_STEPS,
        "grounding": GROUNDING,
    }
    matches = True
    purpose = "is a start for fine-tuning"
    reading = "logits.softmax(1)[0, 1].item()"

    def without_additions(self, options: Mapping[str, object]) -> Options:
        kept = super().without_additions(options)
        if ratios := kept.get("objectives"):
            kept["objectives"] = {name: r for name, r in parse_mix(ratios).items() if not OBJECTIVES[name].is_addition}
        return kept

    def purpose_after(self, objectives: Collection[str]) -> str:
        lessons = dict.fromkeys(filter(None, (OBJECTIVES[name].lesson for name in objectives)))
        return f"was pre-trained to {', and to '.join(lessons)}. It {self.purpose}" if lessons else self.purpose

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> Options:
        return {"num_region_classes": examples.num_classes} if examples.num_classes else {}

    def metric_names(self, collator: Collator, examples: Examples) -> list[str]:
        objectives = map(OBJECTIVES.named, collator.mix(examples))
        return [f"{objective.name}_{figure}" for objective in objectives for figure in objective.figures]

    def soft_loss(
        self, student: torch.Tensor, teacher: torch.Tensor, temperature: float, objective: str, config: UniterConfig
    ) -> torch.Tensor:
        return OBJECTIVES[objective].soft_loss(student, teacher, temperature)

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        return {"match_probability": float(logits.softmax(0)[1])}

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        return [{"label": "match", "score": float(logits.softmax(0)[1])}]

    def review(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> tuple[Metrics, Judgement]:
        """Its objectives are scored by the batch. What each row shows is whether ITM takes its pair for a true one."""
        shares = np.array([record["match_probability"] for record in self.predict(model, collator, examples, tokens)])
        given, figures = [f"a match at {share:.0%}" for share in shares], means_of({"pairs_matched": shares > 0.5})
        judged = Judgement(shares > 0.5, (1 - shares).tolist(), given, ["a match"] * len(given), figures)
        return self.evaluate(model, collator, examples, tokens) | figures(np.arange(len(given))), judged

    def evaluate(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> Metrics:
        """The masks and negatives are the same at every call, so figures are comparable across checkpoints."""
        wanted = list(collator.mix(examples))
        runnable = [name for name in wanted if name in getattr(model, "objectives", wanted)]  # an export has only one
        plain = replace(cast(PreTrainingCollator, collator), joint_masking=False, hard_negative_rate=0.0)
        lengths = plain.lengths(examples, np.arange(len(examples)))

        def work(job: tuple[str, np.ndarray]) -> Sums:
            objective, rows = OBJECTIVES[job[0]], job[1]
            inputs = objective.validation_batch(plain, examples, Batch(rows, mix(VALIDATION_SEED, rows)))
            output = forward(model, inputs | _head_argument(objective))
            tensors: Inputs = {name: value.float().cpu() for name, value in output.items() if torch.is_tensor(value)}
            return objective.measure(inputs, UniterPreTrainingOutput(**tensors))

        jobs = [
            (name, rows)
            for name in runnable or wanted
            for rows in cut_by_tokens(lengths, tokens // OBJECTIVES[name].validation_rows)
        ]
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for sums in run_batches(model, jobs, work):
            for name, sum_and_count in sums.items():
                totals[name] += sum_and_count
        return {name: float(total / count) for name, (total, count) in totals.items() if count}
