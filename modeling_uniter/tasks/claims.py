"""The objectives that make a starter: reading a sentence's claims, judging photos by them, and binding its nouns."""

import json
from typing import Literal, NotRequired

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch.nn import functional
from typing_extensions import TypedDict

from ..data.examples import Examples
from ..data.sampling import Batch, mix
from ..model.grounding import Grounding, Truth
from ..model.modeling_uniter import IGNORED, UniterForPreTraining, UniterPreTrainingOutput
from ..model.packing import PhotoInputs, TextInputs
from ..model.reading import ACROSS, COUNTS, RELATIONS, UPRIGHT
from ..runtime.errors import UserError
from ..sentences.layout import plain_names
from .objective import CorruptingCollator, LossAndLogits, Objective, Sums
from .running import Inputs

FLAGS, CHOICES = ("starts", "goes_on", "exact", "says_more"), ("across", "upright", "relation", "other")
RIVALS = 12  # photos that compete for each sentence of a batch
BINDING_TEMPERATURE, SUMMARY_SCALE, SUMMARY_WEIGHT = 0.1, 0.35, 20.0
UNNAMED, UNBOXED = 0.2, 0.35  # of the rows, whose things the detector seems not to know, and of those, not to see


class Claimed(TypedDict):
    """A noun, by its characters. Without `least` and `most`, only its names are known."""

    start: NonNegativeInt
    end: NonNegativeInt
    names: list[str]
    is_exact: bool
    least: NotRequired[NonNegativeInt]
    most: NotRequired[NonNegativeInt]
    spot: NotRequired[str]
    relation: NotRequired[Literal["left", "right", "top", "bottom", "more", "or"]]  # to the next in the list


class Reads(TypedDict):
    things: list[Claimed]
    says_more: bool | None


class OfGrounding(Objective):
    figures, is_addition = ("accuracy", "loss"), True

    def require(self, collator: CorruptingCollator, examples: Examples, column: str) -> None:
        if not collator.config.is_grounded or examples.is_empty(column):
            raise UserError(
                f"{examples.where(0)} and on: {self.name} needs the column `{column}`, as `uniter describe --captions` "
                f"writes it, and the starter or --grounding."
            )

    def measure(self, inputs: Inputs, output: UniterPreTrainingOutput) -> Sums:
        """The logits are above 0 for each row that is right."""
        return self.loss_and_accuracy(output["loss"], output["logits"] > 0)


class Reading(OfGrounding):
    name, lesson = "read", "read what a sentence claims"
    thaws = ("grounding.reader", "grounding.classes.readings")

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        """Each token's `labels` are those of `FLAGS`, `CHOICES`, the counts and the classes."""
        self.require(collator, examples, "claims")
        rows, classes = examples.rows(batch.indices), plain_names(collator.config.entries["aligned"]["classes"])[1:]
        limit = {"truncation": True, "max_length": collator.config.max_position_embeddings}
        words = collator.processor.tokenizer(
            [row["text"] for row in rows], padding=True, return_offsets_mapping=True, return_tensors="pt", **limit
        )
        labels = np.full((*words["input_ids"].shape, len(FLAGS) + len(CHOICES) + COUNTS + len(classes)), IGNORED)
        for own, row, offsets in zip(labels, rows, words.pop("offset_mapping").numpy(), strict=True):
            if row["claims"]:
                _label(own, json.loads(row["claims"]), offsets, classes)
        nothing = {"region_features": torch.zeros(len(rows), 0, 0), "region_mask": torch.zeros(len(rows), 0)}
        return {**words, **nothing, "labels": torch.from_numpy(labels)}

    def loss(self, model: UniterForPreTraining, inputs: Inputs, labels: torch.Tensor) -> LossAndLogits:
        grounding, text = Grounding.on(model.uniter), TextInputs.of(inputs)
        logits = grounding.reader(grounding.word_vectors(text, model.uniter), text.real(), grounding.classes)
        flags, choices, sets = labels.tensor_split([len(FLAGS), len(FLAGS) + len(CHOICES)], 2)
        logits["other"] = (logits["asks"] @ logits["answers"].mT).masked_fill(flags[:, None, :, 0] != 1, -1e4)
        odds, truth = torch.cat([logits[name] for name in (*FLAGS, "counts", "names")], 2), torch.cat([flags, sets], 2)
        losses = functional.binary_cross_entropy_with_logits(odds, truth.float(), reduction="none") * (truth != IGNORED)
        total, wrong = losses.sum(), (((odds > 0) != truth) & (truth != IGNORED)).sum((1, 2))
        for name, chosen in zip(CHOICES, choices.unbind(2), strict=True):
            total = total + 3 * functional.cross_entropy(logits[name].mT, chosen, reduction="sum")
            wrong = wrong + ((logits[name].argmax(2) != chosen) & (chosen != IGNORED)).sum(1)
        return total / len(labels), 0.5 - wrong.float()


def _label(labels: np.ndarray, reads: Reads, offsets: np.ndarray, classes: list[str | None]) -> None:
    flags, choices, counts, names = np.split(labels, np.cumsum([len(FLAGS), len(CHOICES), COUNTS]), 1)
    flags[: np.flatnonzero(offsets[:, 1]).max(initial=0) + 2, :2] = 0  # with the special tokens
    flags[0, 3] = IGNORED if reads["says_more"] is None else reads["says_more"]
    spans = [np.flatnonzero((offsets[:, 0] < one["end"]) & (offsets[:, 1] > one["start"])) for one in reads["things"]]
    for thing, own, following in zip(reads["things"], spans, [*spans[1:], np.empty(0)], strict=False):
        flags[own[:1], 0], flags[own[1:], 1], flags[own, 2] = 1, 1, thing["is_exact"]
        names[own] = [name in thing["names"] for name in classes]
        if "least" in thing:
            amounts, spot = np.arange(COUNTS), thing.get("spot", "").split()
            counts[own] = (amounts >= min(thing["least"], COUNTS - 1)) & (amounts <= thing.get("most", COUNTS))
            sides = [next((place for place, side in enumerate(axis) if side in spot), 0) for axis in (ACROSS, UPRIGHT)]
            choices[own, :3] = [*sides, RELATIONS.index(thing.get("relation"))]
            if "relation" in thing and len(following):
                choices[own[:1], 3] = following[0]


class Judging(OfGrounding):
    """Matching without the Transformer, which is cheap enough to let many photos compete for each sentence."""

    name, lesson = "judge", "tell which photos a sentence is true of"
    thaws = ("grounding.perception", "grounding.classes.traits", "truth.changes", "truth.leniency")
    takes_false_rows = True

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        self.require(collator, examples, "is_true")
        rows = collator.negatives(examples).rivals(*batch, RIVALS).ravel()
        return collator.labelled_inputs(examples, Batch(rows, mix(batch.seeds[:, None], np.arange(RIVALS)).ravel()))

    def validation_batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        self.require(collator, examples, "is_true")
        return collator.labelled_inputs(examples, batch)

    def loss(self, model: UniterForPreTraining, inputs: Inputs, labels: torch.Tensor) -> LossAndLogits:
        grounding, text, photo = Grounding.on(model.uniter), TextInputs.of(inputs), PhotoInputs.of(inputs)
        claims = grounding.read(text, model.uniter)
        if model.training:  # only the detector's classes have boxes to learn from, so some play things without one
            chance = torch.rand(len(labels), 1, device=labels.device)
            hidden = (torch.rand_like(claims.exact) < 0.7) * (chance < UNNAMED) * claims.exact * (1 - claims.says_more)
            photo = _without_classes(photo, (hidden[..., None] * claims.names).amax(1), chance < UNNAMED * UNBOXED)
            claims = claims._replace(names=claims.names * (1 - hidden[..., None]), exact=claims.exact * (1 - hidden))
        odds = Truth.on(model)(grounding.find(claims, photo), claims.says_more * 0)[:, 0]
        return functional.binary_cross_entropy_with_logits(odds, labels.float()), odds * (2 * labels - 1)


class Binding(Objective):
    """A noun's last state is nearest to those of its regions, and the pooled state tells the words and the classes.

    Alignment alone lets all states drift together. Matching alone leaves one direction in the pooled state, from which
    a new head learns very slowly.
    """

    name, lesson, is_addition = "bind", "keep a noun near the regions that it names", True

    def batch(self, collator: CorruptingCollator, examples: Examples, batch: Batch) -> Inputs:
        if not collator.config.is_grounded:
            raise UserError(f"{self.name} needs the starter or --grounding.")
        return collator.labelled_inputs(examples, batch)

    def loss(self, model: UniterForPreTraining, inputs: Inputs, labels: torch.Tensor) -> LossAndLogits:
        text, photo = TextInputs.of(inputs), PhotoInputs.of(inputs)
        encoded, pair = model.encode_pair(text, photo, wanted_states=True)
        words, regions = (
            functional.normalize(one.float(), dim=2) for one in (encoded.text_hidden_state, encoded.region_hidden_state)
        )
        logits = (words @ regions.mT / BINDING_TEMPERATURE).float()
        logits = logits.masked_fill(~(text.real()[..., None] & photo.real()[:, None]), -1e4)
        found = pair.found
        bound = functional.normalize(found.claims.tokens, p=1, dim=2).mT @ (
            found.shares * found.members.amax(2, keepdim=True)
        )
        binding = -(bound * (logits.log_softmax(1) + logits.log_softmax(2))).sum() / (2 * len(logits))
        with torch.no_grad():
            grounding = Grounding.on(model.uniter)
            said = (grounding.word_vectors(text, model.uniter).float() * text.real()[..., None])[:, 1:].sum(1)
            seen = found.scene.classes.amax(1).square() @ grounding.classes.spellings.float()
            said, seen = (functional.layer_norm(one - one.mean(0), one.shape[1:]) for one in (said, seen))
        summing_up = functional.mse_loss(encoded.pooler_output.float(), (SUMMARY_SCALE * (said + seen)).tanh())
        return binding + SUMMARY_WEIGHT * summing_up, logits


def _without_classes(photo: PhotoInputs, hidden: torch.Tensor, are_unboxed: torch.Tensor) -> PhotoInputs:
    """`hidden` is B,C. Their boxes go to the detector's next guess, less surely, or in some rows are not there."""
    assert photo.region_classes is not None
    probs = photo.region_classes[..., 1:]
    lost, kept = (probs * hidden[:, None]).sum(2, keepdim=True), probs * (1 - hidden[:, None])
    kept = kept + functional.normalize(kept, p=1, dim=2) * lost * torch.rand_like(lost).sqrt()
    classes = torch.cat([1 - kept.sum(2, keepdim=True), kept], 2)
    return photo._replace(region_classes=classes, masked_regions=(lost[..., 0] > 0.2) & are_unboxed)
