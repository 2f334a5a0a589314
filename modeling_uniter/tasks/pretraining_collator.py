"""Batches for the pre-training objectives."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..data.examples import Example, Examples
from ..data.negatives import NONE, Negatives
from ..data.sampler import Batch
from ..data.seeding import uniform
from ..data.tokens import caption_numbers
from ..model.task_model import IGNORED
from ..processing.regions import pad_regions
from ..runtime.errors import UserError
from .collator import Collator, Inputs
from .hard_negatives import nearest_photos
from .masking import mask_regions, mask_words, ordinary_word_ids
from .settings import parse_setting

logger = logging.getLogger(__name__)

CLASS_OBJECTIVES = ("mrc", "mrc_kl")
_SWAP = 200


def negatives_of(examples: Examples, collator: Collator) -> Negatives:
    tokens = collator.tokens(examples)
    return examples.memo(("negatives", id(tokens)), lambda: Negatives(examples.photos[:, 0], caption_numbers(tokens)))


def share_negatives(examples: Examples, source: Collator, other: Collator) -> None:
    """Make a collator with another tokenizer draw the same wrong pairs."""
    examples.memo(("negatives", id(other.tokens(examples))), lambda: negatives_of(examples, source))


def require_negatives(examples: Examples, collator: Collator) -> None:
    negatives = negatives_of(examples, collator)
    if len(negatives.true_pairs) == negatives.num_photos * (negatives.caption_of_row.max() + 1):
        raise UserError(
            f"{examples.where(0)} and on: matching needs mismatched pairs, so at least two photos with different "
            f"captions, and these {len(examples)} examples have none."
        )


@dataclass
class MatchingCollator(Collator):
    """The base of collators that draw wrong photos."""

    hard_negative_rate: float = field(default=0.0, kw_only=True)

    def begin_training(self, model: Any, examples: Examples) -> None:
        if self.hard_negative_rate and len(examples.keys) > 1:
            negatives_of(examples, self).look_alikes = nearest_photos(model, self, examples)

    def wrong_photos(self, examples: Examples, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return negatives_of(examples, self).wrong_photos(rows, seeds, self.hard_negative_rate)


@dataclass
class PreTrainingCollator(MatchingCollator):
    """Each call draws one objective, and masks only the modality that it predicts.

    Args:
        objectives: Names with their ratios. Without class probabilities in the store, "mrc" and "mrc_kl" drop out.
        word_mask_rate, region_mask_rate: The chance that a word or region is chosen.
        joint_masking: Mask both modalities for every masked objective, as in the paper's ablation.
        negative_rate: The chance that an ITM pair is mismatched.
        swap: What a mismatch replaces: "image", "text" or "either".
        hard_negative_rate: Under `UniterTrainer`, the chance that a wrong photo is a look-alike of the right one.
    """

    objectives: Mapping[str, float] = field(default_factory=lambda: {"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1})
    word_mask_rate: float = 0.15
    region_mask_rate: float = 0.15
    joint_masking: bool = False
    negative_rate: float = 0.5
    swap: str = "image"

    def __post_init__(self) -> None:
        for name in ("objectives", "word_mask_rate", "region_mask_rate", "negative_rate", "swap"):
            setattr(self, name, parse_setting(name, getattr(self, name)))

    def __call__(self, rows: Sequence[Example]) -> Inputs:
        """A stock `Trainer` reports a validation loss only for batches that have both kinds of label."""
        inputs = super().__call__(rows)
        no_words = torch.full_like(inputs["input_ids"], IGNORED)
        no_classes = torch.empty(*inputs["region_mask"].shape, 0)
        return {"labels": no_words, "region_labels": no_classes} | inputs

    def mix(self, examples: Examples, wanted: Mapping[str, float] | None = None) -> dict[str, float]:
        ratios = parse_setting("objectives", wanted or self.objectives)
        return examples.memo(("mix", id(self), *ratios.items()), lambda: self._possible(examples, ratios))

    def _possible(self, examples: Examples, ratios: dict[str, float]) -> dict[str, float]:
        if not (by_class := [name for name in ratios if name in CLASS_OBJECTIVES]):
            return ratios
        source = examples.regions
        if not examples.catalog["has_class_probs"].any():
            if len(by_class) == len(ratios):
                raise UserError(f"{by_class[0]} needs class probabilities, which {source.name} does not have.")
            logger.warning("%s has no class probabilities, so %s is left out.", source.name, " and ".join(by_class))
            return {name: ratio for name, ratio in ratios.items() if name not in by_class}
        if examples.num_classes != self.config.num_region_classes:
            raise UserError(
                f"{source.name} has {examples.num_classes} region classes, but the model has "
                f"{self.config.num_region_classes}. Set `num_region_classes`, or leave out {by_class[0]}."
            )
        return ratios

    def collate(self, examples: Examples, batch: Batch, objective: str) -> Inputs:
        if objective == "itm":
            return self.matching_inputs(examples, *self.draw_pairs(examples, batch, self.negative_rate))
        if objective == "itc":
            matches = negatives_of(examples, self).is_true(batch.indices[:, None], examples.photos[batch.indices, 0])
            return self.inputs(examples, batch.indices) | {"labels": torch.from_numpy(matches), "objective": "itc"}
        by_class = objective in CLASS_OBJECTIVES
        photos = self.photos(examples, examples.photos[batch.indices, 0], class_probs=by_class)
        inputs: Inputs = self.text_inputs(examples, *batch) | pad_regions(photos) | {"objective": objective}
        eligible = inputs["region_mask"].bool()
        if by_class:
            classes = self.config.num_region_classes
            probs = [torch.zeros(len(p), classes) if p.class_probs is None else p.class_probs.float() for p in photos]
            inputs["region_labels"] = pad_sequence(probs, batch_first=True)
            eligible &= inputs["region_labels"].any(2)  # boxes that no detector saw have no target
        if objective == "mlm" or self.joint_masking:
            tokenizer = self.processor.tokenizer
            inputs["input_ids"], labels = mask_words(inputs, batch.seeds, self.word_mask_rate, tokenizer, self._words)
            if objective == "mlm":
                inputs["labels"] = labels
        if objective != "mlm" or self.joint_masking:
            inputs["masked_regions"] = mask_regions(eligible, batch.seeds, self.region_mask_rate)
        return inputs

    def draw_pairs(self, examples: Examples, batch: Batch, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """The row of each pair's text, and its photo. A pair stays true if nothing mismatches it."""
        negatives = negatives_of(examples, self)
        rows, photos = batch.indices.copy(), examples.photos[batch.indices, 0].copy()
        mismatch, side = uniform(batch.seeds, _SWAP, 2).T
        swaps_text = side < {"image": 0, "either": 0.5, "text": 1}[self.swap]
        for values, swapped, draw in (
            (photos, ~swaps_text, partial(self.wrong_photos, examples)),
            (rows, swaps_text, negatives.wrong_captions),
        ):
            places = np.flatnonzero((mismatch < rate) & swapped)
            drawn = draw(batch.indices[places], batch.seeds[places])
            values[places[drawn != NONE]] = drawn[drawn != NONE]
        return rows, photos

    def matching_inputs(self, examples: Examples, rows: np.ndarray, photos: np.ndarray) -> Inputs:
        labels = torch.from_numpy(negatives_of(examples, self).is_true(rows, photos)).long()
        inputs = self.text_inputs(examples, rows) | pad_regions(self.photos(examples, photos))
        return inputs | {"labels": labels, "objective": "itm"}

    def training_lengths(self, examples: Examples, batch: Batch, objective: str) -> np.ndarray:
        if objective != "itm":
            return self.lengths(examples, batch.indices)
        rows, photos = self.draw_pairs(examples, batch, self.negative_rate)
        return self.text_lengths(examples)[rows] + examples.catalog["num_regions"][photos]

    def check_training(self, examples: Examples, mix: Mapping[str, float]) -> None:
        if "itm" in mix or "itc" in mix:
            require_negatives(examples, self)

    @cached_property
    def _words(self) -> torch.Tensor:
        return ordinary_word_ids(self.processor.tokenizer, self.config.vocab_size)
