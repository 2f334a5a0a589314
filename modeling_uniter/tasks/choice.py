"""Multiple choice with any number of choices."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..data.columns import INPUT_IDS, Column, list_of, parse_text
from ..data.examples import Examples
from ..data.shards import cells_at
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterForMultipleChoice
from ..processing.processing_uniter import Segments, stack_padded
from ..runtime.errors import UserError
from .collator import Collator
from .labels import plain_label
from .running import Inputs
from .task import Judgement, Record, Task, best_first, by_agreement

TEXTS, ID_LISTS = pa.list_(pa.string()), pa.list_(INPUT_IDS.type)
CHOICES = Column("choices", TEXTS, list_of(parse_text), required=True, stand_in="choice_ids", separable=True)
CHOICE_IDS = Column("choice_ids", ID_LISTS, list_of(INPUT_IDS.parse))


def _parse_label(cell: object) -> str:
    # A number is an index for certain. Text may be an index or a choice, which only the whole row can tell.
    return f"index {cell}" if isinstance(cell, int | float) else f"text {parse_text(cell)}"


def label_column(name: str) -> Column:
    return Column(name, pa.string(), _parse_label, target=True)


def resolve_labels(examples: Examples, label: str, texts: str, ids: str) -> Examples:
    """Turn a column of indices, or of the right choices' texts, into indices."""
    columns = [examples.values(name) for name in (label, texts, ids)]
    cells = [(index, cell.split(" ", 1)) for index, cell in enumerate(columns[0]) if cell is not None]
    options = [[plain_label(text) for text in row or []] for row in columns[1]]
    counts = [len(row or its_ids or []) for row, its_ids in zip(columns[1], columns[2], strict=True)]
    if few := [index for index, count in enumerate(counts) if count < 2]:
        raise UserError(f"{examples.where(few[0])}: `{texts}` needs at least two entries.")

    by_index, by_text = {}, {}
    for index, (kind, value) in cells:
        if (value := plain_label(value)).isdecimal() and int(value) < counts[index]:
            by_index[index] = int(value)
        if kind == "text" and value in options[index]:
            by_text[index] = options[index].index(value)
    complete = [reading for reading in (by_index, by_text) if len(reading) == len(cells)]
    if not complete:
        index, (_, value) = next(cell for cell in cells if cell[0] not in max(by_index, by_text, key=len))
        raise UserError(
            f"{examples.where(index)}: `{label}` is '{value}'. Give in every row either the right choice's index, "
            f"from 0 to {counts[index] - 1}, or its text."
        )
    if complete[0] != complete[-1]:
        raise UserError(
            f"{examples.where(cells[0][0])} and on: `{label}` could be an index or a choice's text. "
            f"Use JSON Lines with the index as a number."
        )
    indices = pa.array([complete[0].get(index) for index in range(len(examples))], pa.int64())
    return examples.with_column(label, indices)


def worded(places: list[int], options: list[list[str] | None]) -> list[str]:
    return [f"{place}: {texts[place]}" if texts else str(place) for place, texts in zip(places, options, strict=True)]


def sureness(scores: list[float]) -> float:
    return float(torch.tensor(scores).softmax(0).max())


def ranked_choices(logits: torch.Tensor, choices: list[str], top_k: int | None) -> list[Record]:
    scores = logits[: len(choices)].softmax(0)
    return [{"label": choices[place], "score": score, "index": place} for place, score in best_first(scores, top_k)]


@dataclass
class MultipleChoiceCollator(Collator):
    """Text is B,C,T: the question and one choice in each row."""

    segments: ClassVar[tuple[tuple[str, str], ...]] = (("text", "input_ids"), ("choices", "choice_ids"))

    def segment_tokens(self, examples: Examples, indices: np.ndarray) -> list[tuple[list, ...]]:
        columns = (cells_at(self.tokens(examples, place), indices) for place in range(len(self.segments)))
        return list(zip(*columns, strict=True))

    def choice_inputs(self, examples: Examples, indices: np.ndarray, rows: list[list[Segments]]) -> Inputs:
        texts = self.processor.pad(list(map(self.pad_texts, rows)))
        return {**texts, **self.photo_inputs(examples, examples.photos[indices, 0])}

    def inputs(self, examples: Examples, indices: np.ndarray) -> Inputs:
        questions = self.segment_tokens(examples, indices)
        rows: list[list[Segments]] = [[(question, answer) for answer in answers] for question, answers in questions]
        inputs = self.choice_inputs(examples, indices, rows)
        if self.processor.aligned and all(choices := examples.values("choices", indices)):
            inputs["text_features"] = stack_padded(list(map(self.processor.text_features, choices)))
        return inputs

    def choice_counts(self, examples: Examples, indices: np.ndarray, segment: int = 1) -> np.ndarray:
        return pc.list_value_length(self.tokens(examples, segment).take(indices)).to_numpy()

    def lengths(self, examples: Examples, indices: np.ndarray) -> np.ndarray:
        return super().lengths(examples, indices) * self.choice_counts(examples, indices)


class MultipleChoice(Task):
    name = "multiple-choice"
    columns = (*Task.columns, CHOICES, CHOICE_IDS, label_column("label"))
    model_class = UniterForMultipleChoice
    collator_class = MultipleChoiceCollator
    also_runs = ("vcr",)
    purpose = "chooses among given answers to a question about a photo"
    sample_text = 'text="What colour is it?", choices=["red", "blue"]'
    reading = "logits.argmax().item()"

    def prepare(self, examples: Examples) -> Examples:
        return resolve_labels(examples, "label", "choices", "choice_ids")

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        (row,) = examples.rows([index])
        scores = logits[: len(row["choices"] or row["choice_ids"])]
        best = int(scores.argmax())
        return {"label": best, "choice": row["choices"] and row["choices"][best], "scores": scores.tolist()}

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        return ranked_choices(logits, examples.values("choices", [index])[0], top_k)

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        sides = ([prediction["label"] for prediction in predictions], examples.values("label"))
        given, truth = (worded(side, examples.values("choices")) for side in sides)
        return by_agreement(given, truth, [sureness(prediction["scores"]) for prediction in predictions])
