"""Whether a sentence follows from photos: visual entailment with one, and NLVR2 with two."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from ..data.examples import Examples
from ..data.table_files import write_csv, write_document
from ..data.tables import TEXT, Column, list_of, parse_image, parse_text, plain_label
from ..model.configuration_uniter import REASONING_HEADS, UniterConfig
from ..model.modeling_uniter import ENTAILMENT_LABELS, UniterForVisualEntailment, UniterForVisualReasoning
from ..runtime.errors import UserError
from ..runtime.options import Options, one_of
from .collator import Collator
from .running import Inputs
from .task import (
    SHARED_COLUMNS,
    Credits,
    Judgement,
    LabellingTask,
    Record,
    Setting,
    Settings,
    Task,
    by_agreement,
    label_fields,
    means_of,
)


def _label_column(indices: Mapping[str, int], choices: str) -> Column:
    def parse(cell: object) -> int:
        if (label := plain_label(parse_text(cell))) not in indices:
            raise UserError(f"the labels are {choices}")
        return indices[label]

    return Column("label", pa.int64(), parse, target=True)


_ENTAILMENTS = {spelling: index for index, name in enumerate(ENTAILMENT_LABELS) for spelling in (name, str(index))}
_TRUTHS = {"false": 0, "0": 0, "no": 0, "true": 1, "1": 1, "yes": 1}


@dataclass
class EntailmentCollator(Collator):
    """Labels are 0 for contradiction, 1 for entailment and 2 for neutral."""


class Entailment(LabellingTask):
    name = "entailment"
    columns = (*Task.columns, _label_column(_ENTAILMENTS, "contradiction (0), entailment (1) and neutral (2)"))
    model_class = UniterForVisualEntailment
    collator_class = EntailmentCollator
    has_sigmoids = True
    purpose = "tells whether a photo entails a sentence, contradicts it or leaves it open"

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> Options:
        return label_fields(ENTAILMENT_LABELS)

    def probabilities(self, logits: torch.Tensor, config: UniterConfig) -> torch.Tensor:
        return logits.sigmoid() / logits.sigmoid().sum()  # the three were trained as separate sigmoids

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        probabilities = dict(zip(ENTAILMENT_LABELS, self.probabilities(logits, config).tolist(), strict=True))
        return {"label": ENTAILMENT_LABELS[int(logits.argmax())], "probabilities": probabilities}

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        truth = [ENTAILMENT_LABELS[label] for label in examples.each("label")]
        confidence = [max(record["probabilities"].values()) for record in predictions]
        return by_agreement([record["label"] for record in predictions], truth, confidence, has_classes=True)

    def write(self, predictions: list[Record], examples: Examples, path: Path) -> None:
        labels = {str(record["id"]): record.get("label") or {"error": record["error"]} for record in predictions}
        if len(labels) < len(predictions):
            raise UserError("Ids repeat, so a map from id to label would lose rows. Write to a .jsonl file instead.")
        write_document(labels, path)


def _parse_pair(cell: object) -> list[str]:
    if len(keys := list_of(parse_image)(cell)) != 2:
        raise UserError("expected exactly two photos")
    return keys


def nlvr2_credits(right: np.ndarray, identifiers: Sequence[object], sentences: Sequence[object]) -> Credits:
    """Consistency counts at a group's first row. Official ids (`split-set-pair-sentence`) group, or sentences."""

    def group(identifier: object, sentence: object) -> str:
        official = re.fullmatch(r"([^-]+-\d+)-\d+-(\d+)", str(identifier))
        return "-".join(official.groups()) if official else f"sentence {sentence}"

    named = [group(*pair) for pair in zip(identifiers, sentences, strict=True)]
    _, firsts, groups = np.unique(named, return_index=True, return_inverse=True)
    consistent = np.full(len(right), np.nan)
    consistent[firsts] = np.bincount(groups, 1 - right) == 0
    return {"accuracy": right, "consistency": consistent}


@dataclass
class ReasoningCollator(Collator):
    """Regions are B,2,K,…; the head decides how the two photos meet."""

    def inputs(self, examples: Examples, indices: np.ndarray) -> Inputs:
        photos = self.photo_inputs(examples, examples.photos[indices].ravel())
        return self.text_inputs(examples, indices) | {name: one.unflatten(0, (-1, 2)) for name, one in photos.items()}

    def lengths(self, examples: Examples, indices: np.ndarray) -> np.ndarray:
        second_text = 0 if self.config.reasoning_head == "triplet" else self.text_lengths(examples)[indices]
        return super().lengths(examples, indices) + second_text


class Nlvr2(LabellingTask):
    name = "nlvr2"
    columns = (
        Column("images", pa.list_(pa.string()), _parse_pair, required=True, separable=True),
        TEXT,
        *SHARED_COLUMNS,
        _label_column(_TRUTHS, "True (1) and False (0)"),
    )
    model_class = UniterForVisualReasoning
    collator_class = ReasoningCollator
    metric_class = "Nlvr2Metric"
    settings = {
        "reasoning_head": Setting(one_of(*REASONING_HEADS), f"how the photos meet: {', '.join(REASONING_HEADS)}"),
        "second_image_type": Setting(one_of(1, 2), "region type of the second photo, 1 or 2"),
    }
    submission_suffix = ".csv"
    purpose = "tells whether a sentence is true of two photos"
    sample_text = 'text="The left photo is red."'
    reading = "bool(logits.argmax())"

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> Options:
        return label_fields(["False", "True"])

    def metric_names(self, collator: Collator, examples: Examples) -> list[str]:
        return ["accuracy", "consistency"]

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        return {"label": bool(logits.argmax()), "probability_true": float(logits.softmax(0)[1])}

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        given, truth = [str(p["label"]) for p in predictions], [str(bool(label)) for label in examples.each("label")]
        confidence = [max(p["probability_true"], 1 - p["probability_true"]) for p in predictions]
        judged, rows = by_agreement(given, truth, confidence, True), examples.rows(np.arange(len(examples)))
        ids, sentences = [row["id"] for row in rows], [row["text"] or row["input_ids"] for row in rows]
        return replace(judged, figures=means_of(nlvr2_credits(judged.credit, ids, sentences)))

    def write(self, predictions: list[Record], examples: Examples, path: Path) -> None:
        write_csv(([record["id"], record.get("label", record.get("error"))] for record in predictions), path)
