"""Every pre-training objective by name: the paper's, a contrastive one, and those that users register."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat
from torch.nn import functional

from ..data.examples import Examples
from ..data.sampler import Batch
from ..model.losses import IGNORED, mean_or_zero
from ..model.pretraining_head import UniterPreTrainingOutput
from ..processing.plugins import Registry
from ..runtime.errors import UserError
from ..runtime.options import option_name, typed
from .claims import Binding, Judging, Reading
from .objective import CorruptingCollator, Objective, Sums
from .running import Inputs


class BuiltIn(Objective):
    """The head computes its loss, so that a checkpoint's code can do so without the package."""

    figures: ClassVar[tuple[str, ...]] = ("accuracy", "loss")

    @property
    def selector(self) -> str:
        return self.name

    def sums(self, mean_loss: torch.Tensor, is_right: torch.Tensor) -> Sums:
        count = len(is_right)
        return {
            f"{self.name}_loss": (count * float(mean_loss), count),
            f"{self.name}_accuracy": (100.0 * int(is_right.sum()), count),
        }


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
        sums = self.sums(functional.cross_entropy(logits, truth), logits.argmax(1) == truth)
        if output.wra_distance is not None:
            for name, label in (("wra_matched_distance", 1), ("wra_mismatched_distance", 0)):
                sums[name] = (float(output.wra_distance[truth == label].sum()), int((truth == label).sum()))
        return sums


class MaskedWords(BuiltIn):
    name = "mlm"
    lesson = "fill in masked words"
    needs_labels = True

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        return collator.masked_inputs(examples, batch, words=True)

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        return self.sums(output["loss"], output["logits"].argmax(1) == inputs["labels"][inputs["labels"] != IGNORED])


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
        return self.sums(output["loss"], output["logits"].argmax(1) == best_object)


class RegionDistribution(MaskedRegions):
    """Its loss is a mean over classes too. The figure is the KL of a whole region."""

    name = "mrc_kl"
    needs_class_probs = True

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        logits, probs = output["logits"], inputs["region_labels"][inputs["masked_regions"]]
        return self.sums(output["loss"] * logits.shape[1], logits.argmax(1) == probs.argmax(1))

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
        return self.sums(output["loss"], inputs["labels"].gather(1, output["logits"].argmax(1, keepdim=True)))


_BUILT_IN = (
    Matching,
    MaskedWords,
    FeatureRegression,
    RegionClass,
    RegionDistribution,
    Contrast,
    Reading,
    Judging,
    Binding,
)
OBJECTIVES: Registry[Objective] = Registry("objective", {entry.name: entry() for entry in _BUILT_IN})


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
