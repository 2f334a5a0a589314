"""The base of every pre-training objective, and what objectives make their batches with."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from ..data.examples import Examples
from ..data.sampling import NONE, Batch, LookAlikes, Negatives, uniform
from ..data.tables import Column
from ..model.modeling_uniter import IGNORED, UniterForPreTraining, UniterPreTrainingOutput
from ..processing.regions import Regions, pad_regions
from ..runtime.errors import UserError
from ..runtime.options import typed
from .collator import Collator, Row, caption_numbers
from .recall import embed_photos
from .running import Inputs, Network
from .task import softmax_divergence

Sums = dict[str, tuple[float, int]]  # each figure's sum over a batch, and the count to divide by
LossAndLogits = tuple[torch.Tensor, torch.Tensor]
Rate = float | np.ndarray  # the chance of a mismatch, for all rows or for each

MASK_SHARE, RANDOM_SHARE = 0.8, 0.1  # the rest of the chosen words stay as they are
_CHOOSE_WORD, _CORRUPT_WORD, _REPLACE_WORD, _CHOOSE_REGION, _FORCE_REGION = range(100, 105)
_SWAP = 200
TEXT_SWAPS = {"image": 0, "text": 1, "either": 0.5}  # the share of mismatches that replace the text
NEIGHBOURS = 16
POOL = 4096  # photos compared with each other, which keeps the cost linear in the corpus
MOST_PHOTOS = 8 * POOL  # a run must not wait for millions to be embedded


class Twin(TypedDict):
    """A statement and its foil for the mirror image, in which the classes of each `renamed` pair change places."""

    text: str
    foil: str
    renamed: list[tuple[NonNegativeInt, NonNegativeInt]]


def json_column(name: str, kind: object) -> Column:
    """Its cells are checked against the type `kind`, and kept as JSON."""

    def parse(cell: object) -> str:
        return json.dumps(typed(name, json.loads(cell) if isinstance(cell, str) else cell, kind))

    return Column(name, pa.string(), parse)


def mirrored(regions: Regions, classes: Mapping[int, int]) -> Regions:
    """`classes` pairs the columns of `class_probs` that change places. The features stay as they are."""
    probs, width = regions.class_probs, regions.size[0]
    boxes = regions.boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor([width, 0, width, 0])
    if classes and probs is not None:
        probs = probs[:, [classes.get(column, column) for column in range(probs.shape[1])]]
    return replace(regions, boxes=boxes, class_probs=probs, stored_positions=None)


@dataclass(kw_only=True)
class MatchingCollator(Collator):
    """The base of collators that draw wrong pairs. From a dataset's own rows, they draw within the batch.

    Args:
        hard_negative_rate: Under `UniterTrainer`, the chance that a wrong photo is a look-alike of the right one.
    """

    hard_negative_rate: float = 0.0

    def from_plain_rows(self, rows: Sequence[Row]) -> Inputs:
        """What the processor made still has to be paired or masked, unless it has its labels."""
        is_unfinished = "region_features" in rows[0] and "labels" not in rows[0]
        return super().from_plain_rows(list(map(_table_row, rows)) if is_unfinished else rows)

    def negatives(self, examples: Examples) -> Negatives:
        return examples.memo(
            ("negatives", self.tokenising),
            lambda: Negatives(examples.photos[:, 0], caption_numbers(self.tokens(examples))),
        )

    def share_draws(self, examples: Examples, other: Self) -> None:
        examples.memo(("negatives", other.tokenising), lambda: self.negatives(examples))

    def require_negatives(self, examples: Examples) -> None:
        negatives = self.negatives(examples)
        if len(negatives.true_pairs) == negatives.num_photos * (negatives.caption_of_row.max() + 1):
            raise UserError(
                f"{examples.where(0)} and on: matching needs mismatched pairs, so at least two photos with different "
                f"captions, and these {len(examples)} examples have none."
            )

    def begin_training(self, model: Network, examples: Examples) -> None:
        if self.hard_negative_rate and len(examples.keys) > 1:
            self.negatives(examples).look_alikes = nearest_photos(model, self, examples)

    def wrong_photos(self, examples: Examples, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self.negatives(examples).wrong_photos(rows, seeds, self.hard_negative_rate)

    def pair_inputs(
        self, examples: Examples, rows: np.ndarray, photos: np.ndarray, seeds: np.ndarray | None = None
    ) -> Inputs:
        """The text of each of `rows` with one of `photos`, labelled 1 where they belong together."""
        labels = torch.from_numpy(self.negatives(examples).is_true(rows, photos)).long()
        return self.text_inputs(examples, rows) | self.photo_inputs(examples, photos, seeds) | {"labels": labels}


def _table_row(processed: Row) -> Row:
    def real(name: str, mask: str) -> torch.Tensor:
        values = torch.as_tensor(processed[name])
        return values[torch.as_tensor(processed[mask]).bool()] if mask in processed else values

    features, positions = real("region_features", "region_mask"), real("region_positions", "region_mask")
    probs = real("region_classes", "region_mask") if "region_classes" in processed else None
    regions = Regions(features, positions[:, :4], (1, 1), probs, stored_positions=positions)
    return {"image": regions, "input_ids": real("input_ids", "attention_mask").tolist()}


def nearest_photos(model: Network, collator: Collator, examples: Examples) -> LookAlikes:
    """For each photo, or a sample of a large corpus's, the others that are closest by the model's vectors."""
    photos = np.sort(np.random.default_rng(0).permutation(len(examples.keys))[:MOST_PHOTOS])
    vectors = embed_photos(model, collator, examples, photos=photos)
    pools = np.array_split(np.random.default_rng(0).permutation(len(vectors)), len(vectors) // POOL + 1)
    nearest = np.empty((len(vectors), min(NEIGHBOURS, len(vectors) - 1)), np.int32)
    for pool in pools:
        distances = torch.cdist(vectors[pool], vectors[pool]).fill_diagonal_(torch.inf)
        nearest[pool] = pool[distances.topk(nearest.shape[1], largest=False).indices.numpy()]
    return photos, photos[nearest]


@dataclass(kw_only=True)
class CorruptingCollator(MatchingCollator):
    """Masks words and regions, and mismatches pairs.

    Args:
        word_mask_rate, region_mask_rate: The chance that a word or region is chosen.
        joint_masking: Mask both modalities for every masked objective, as in the paper's ablation.
        negative_rate: The chance that an ITM pair is mismatched.
        swap: What a mismatch replaces: "image", "text" or "either".
    """

    word_mask_rate: float = 0.15
    region_mask_rate: float = 0.15
    joint_masking: bool = False
    negative_rate: float = 0.5
    swap: str = "image"

    def masked_inputs(self, examples: Examples, batch: Batch, words: bool, class_probs: bool = False) -> Inputs:
        """With masked words and their `labels` or, if not `words`, with `masked_regions`."""
        photos = self.photos(examples, examples.photos[batch.indices, 0], class_probs, batch.seeds)
        inputs = self.text_inputs(examples, *batch) | pad_regions(photos, class_probs or self.processor.aligned)
        if class_probs:
            probs = inputs["region_classes"] if self.processor.aligned else inputs.pop("region_classes")
            has_target = probs.any(2)  # boxes that no detector saw have none, and a batch may be all of those
            shape = *has_target.shape, self.config.num_region_classes
            inputs["region_labels"] = probs if probs.shape[2] else torch.zeros(shape)
        else:
            has_pixels = ~torch.from_numpy(self.lack_pixels(examples, batch.indices))
            has_target = inputs["region_features"].any(2) | has_pixels[:, None]
        if words or self.joint_masking:
            inputs["input_ids"], labels = self._mask_words(inputs, batch.seeds)
            if "text_features" in inputs:
                inputs["text_features"].zero_()  # they would give the words away
            if words:
                inputs["labels"] = labels
        if not words or self.joint_masking:
            inputs["masked_regions"] = self._mask_regions(inputs["region_mask"].bool() & has_target, batch.seeds)
        return inputs

    def _mask_words(self, text: Inputs, seeds: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Corrupted ids and their labels. In a segment where no word is chosen, the first becomes `[MASK]`."""
        ids, types, tokenizer = text["input_ids"], text["token_type_ids"], self.processor.tokenizer
        choice, corruption, replacement = (
            torch.from_numpy(uniform(seeds, purpose, ids.shape[1]))
            for purpose in (_CHOOSE_WORD, _CORRUPT_WORD, _REPLACE_WORD)
        )
        words = text["attention_mask"].bool() & (ids != tokenizer.cls_token_id) & (ids != tokenizer.sep_token_id)
        chosen = words & (choice < self.word_mask_rate)
        forced = torch.zeros_like(chosen)
        for segment_type in types.unique():
            segment = words & (types == segment_type)
            forced |= segment & (segment.cumsum(1) == 1) & ~(segment & chosen).any(1, keepdim=True)
        others = self._ordinary_words[(replacement * len(self._ordinary_words)).long()]
        corrupted = torch.where(chosen & (corruption < MASK_SHARE + RANDOM_SHARE), others, ids)
        corrupted[forced | (chosen & (corruption < MASK_SHARE))] = tokenizer.mask_token_id
        return corrupted, ids.masked_fill(~(chosen | forced), IGNORED)

    @cached_property
    def _ordinary_words(self) -> torch.Tensor:
        """The ids that may replace a word: no special, added or placeholder token."""
        tokenizer = self.processor.tokenizer
        excluded = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        ids = [
            index
            for token, index in tokenizer.get_vocab().items()
            if index < self.config.vocab_size and index not in excluded and not re.fullmatch(r"\[unused\d+]", token)
        ]
        return torch.tensor(sorted(ids) or [tokenizer.unk_token_id])

    def _mask_regions(self, eligible: torch.Tensor, seeds: np.ndarray) -> torch.Tensor:
        """B,K: the regions to hide. Where none is chosen, one is drawn uniformly."""
        choice, preference = (
            torch.from_numpy(uniform(seeds, purpose, eligible.shape[1])) for purpose in (_CHOOSE_REGION, _FORCE_REGION)
        )
        chosen = eligible & (choice < self.region_mask_rate)
        preference = preference.masked_fill(~eligible, -1)
        return chosen | (eligible & (preference == preference.amax(1, keepdim=True)) & ~chosen.any(1, keepdim=True))

    def matching_inputs(self, examples: Examples, batch: Batch, rate: Rate) -> Inputs:
        """True and mismatched pairs. A row that has a foil is mismatched by that, and is its twin half the time."""
        if not examples.is_empty("is_true"):
            return self.labelled_inputs(examples, batch)
        rows, photos = self.draw_pairs(examples, batch, rate)
        if examples.is_empty("foil"):
            return self.pair_inputs(examples, rows, photos, batch.seeds)
        own = examples.rows(batch.indices)
        photos = np.where([bool(row["foil"]) for row in own], examples.photos[batch.indices, 0], photos)
        texts, regions = examples.values("text", rows), self.photos(examples, photos, seeds=batch.seeds)
        meanings, labels = list(texts), self.negatives(examples).is_true(rows, photos)
        for place, (mismatch, _, side, choice) in enumerate(uniform(batch.seeds, _SWAP, 4)):
            if foils := (row := own[place])["foil"]:
                labels[place] = mismatch >= np.broadcast_to(rate, len(own))[place]
                meanings[place] = texts[place] = row["text"] if labels[place] else foils[int(choice * len(foils))]
                if row["twin"] and side < 0.5:  # the features are not mirrored, so the sentence keeps its vector
                    twin = json.loads(row["twin"])
                    texts[place] = twin["text" if labels[place] else "foil"]
                    regions[place] = mirrored(regions[place], dict(twin["renamed"]))
        inputs = self.pad_texts([[ids] for ids in self.processor.token_ids(texts)])
        if self.processor.aligned:
            inputs["text_features"] = self.text_features(examples, batch.indices, meanings)
        return inputs | self.processor.region_inputs(regions) | {"labels": torch.from_numpy(labels).long()}

    def labelled_inputs(self, examples: Examples, batch: Batch) -> Inputs:
        """The rows as they are. One that does not say whether it `is_true`, is."""
        labels = torch.tensor([said is not False for said in examples.values("is_true", batch.indices)]).long()
        photos = self.photo_inputs(examples, examples.photos[batch.indices, 0], batch.seeds)
        return self.text_inputs(examples, *batch) | photos | {"labels": labels}

    def draw_pairs(self, examples: Examples, batch: Batch, rate: Rate) -> tuple[np.ndarray, np.ndarray]:
        """The row of each pair's text, and its photo. A pair stays true if nothing mismatches it."""
        rows, photos = batch.indices.copy(), examples.photos[batch.indices, 0].copy()
        mismatch, side = uniform(batch.seeds, _SWAP, 2).T
        swaps_text = side < TEXT_SWAPS[self.swap]
        for values, swapped, draw in (
            (photos, ~swaps_text, partial(self.wrong_photos, examples)),
            (rows, swaps_text, self.negatives(examples).wrong_captions),
        ):
            places = np.flatnonzero((mismatch < rate) & swapped)
            drawn = draw(batch.indices[places], batch.seeds[places])
            values[places[drawn != NONE]] = drawn[drawn != NONE]
        return rows, photos


class Objective:
    """One way to pre-train: its batch, its loss and its validation figures. Give a subclass to `register_objective`.

    It must have `name`, `batch` and `loss`, and works with the layers that `UniterForPreTraining` has.

    Attributes:
        name: What `--objectives` calls it, in lower case.
        figures: Those of `measure` that can pick a run's best state, without the name before them.
    """

    name: ClassVar[str]
    figures: ClassVar[tuple[str, ...]] = ("loss",)
    lesson: ClassVar[str | None] = None  # for model cards: what it teaches, after "to"
    needs_class_probs: ClassVar[bool] = False  # it drops out where the store has none
    needs_negatives: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = True  # to give logits. A teacher then gets them, so it must share the vocabulary
    trains_vectors: ClassVar[bool] = False  # of texts and photos on their own
    validation_rows: ClassVar[int] = 1  # that an example becomes in `validation_batch`
    takes_false_rows: ClassVar[bool] = False
    thaws: ClassVar[tuple[str, ...]] = ()  # modules that it trains, and that are otherwise frozen
    is_addition: ClassVar[bool] = False  # the paper lacks it

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        """The encoder's inputs, and a tensor as `labels`. Whatever is random must follow from `batch.seeds`."""
        raise NotImplementedError

    def loss(self, model: UniterForPreTraining, inputs: Inputs, labels: torch.Tensor) -> LossAndLogits:
        """The mean loss and the logits. `model.uniter(**inputs)` encodes the batch."""
        raise NotImplementedError

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        """Each validation figure's sum over a batch, and the count to divide by."""
        count = self.count_loss_terms(inputs)
        return {f"{self.name}_loss": (count * float(output["loss"]), count)}

    def loss_and_accuracy(self, mean_loss: torch.Tensor, is_right: torch.Tensor) -> Sums:
        """For `measure`, where each term of the loss is right or wrong."""
        count = len(is_right)
        return {
            f"{self.name}_loss": (count * float(mean_loss), count),
            f"{self.name}_accuracy": (100.0 * int(is_right.sum()), count),
        }

    def count_loss_terms(self, inputs: Mapping[str, torch.Tensor]) -> int:
        """How many terms the loss averages over."""
        return len(inputs["input_ids"])

    def validation_batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        return self.batch(collator, examples, batch)

    def lengths(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> np.ndarray:
        """The tokens that each example puts through the encoder."""
        return collator.lengths(examples, batch.indices)

    def soft_loss(self, student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """The loss against a teacher's logits, on the scale of the objective's own."""
        return softmax_divergence(student, teacher, temperature)

    def __str__(self) -> str:
        """So a batch's `objective` names it, whether that is this or, for the head's own, the name."""
        return self.name

    def __call__(self, model: UniterForPreTraining, **inputs: Any) -> UniterPreTrainingOutput:
        """The head calls this inside its `forward`, where DDP and mixed precision apply."""
        labels = inputs.pop("labels", None)
        return UniterPreTrainingOutput(*self.loss(model, inputs, labels))
