"""Multiple choice with any number of choices, and VCR with its second stage of pre-training."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..data.examples import Examples
from ..data.sampling import Batch
from ..data.table_files import write_csv
from ..data.tables import IMAGE, INPUT_IDS, TEXT, Column, as_list, list_of, parse_count, parse_text, plain_label
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterForMultipleChoice
from ..processing.processing_uniter import Segments, stack_padded
from ..runtime.errors import UserError
from ..runtime.options import Options
from .collator import Collator
from .pretrain import OBJECTIVE_SETTINGS, PreTraining, PreTrainingCollator
from .running import Inputs
from .task import (
    SHARED_COLUMNS,
    Credits,
    Judgement,
    Metrics,
    Record,
    Settings,
    Task,
    best_first,
    by_agreement,
    means_of,
)

TEXTS, ID_LISTS = pa.list_(pa.string()), pa.list_(INPUT_IDS.type)
CHOICES = Column("choices", TEXTS, list_of(parse_text), required=True, stand_in="choice_ids", separable=True)
CHOICE_IDS = Column("choice_ids", ID_LISTS, list_of(INPUT_IDS.parse))

PERSON_TOKENS = tuple(f"person_{index}" for index in range(81))
_REFERENCE = re.compile("\0(\\d+)\0")  # stands for an object until the row's `objects` are at hand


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

    def pad_choices(self, rows: Sequence[Sequence[Segments]]) -> Inputs:
        return dict(self.processor.pad(list(map(self.pad_texts, rows))))

    def text_inputs(self, examples: Examples, indices: np.ndarray, seeds: np.ndarray | None = None) -> Inputs:
        questions = self.segment_tokens(examples, indices)
        inputs = self.pad_choices([[(question, answer) for answer in answers] for question, answers in questions])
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


SEGMENTS = (*MultipleChoiceCollator.segments, ("rationales", "rationale_ids"))


def _parse_sentence(cell: object) -> str:
    """Plain text, or VCR's own form: a list of words and of lists of object indices."""
    if (items := as_list(cell)) is None:
        return parse_text(cell)
    words = (
        " ".join(f"\0{parse_count(index)}\0" for index in item) if isinstance(item, list) else parse_text(item)
        for item in items
    )
    return " ".join(words)


def _name_objects(cell: str | list[str] | None, objects: list[str]) -> object:
    def name(reference: re.Match[str]) -> str:
        index = int(reference[1])
        is_person = objects[index].casefold() == "person" and index < len(PERSON_TOKENS)
        return PERSON_TOKENS[index] if is_person else objects[index]

    if isinstance(cell, list):
        return [_REFERENCE.sub(name, sentence) for sentence in cell]
    return cell and _REFERENCE.sub(name, cell)


class VcrTable(Task):
    """What VCR and its second stage of pre-training read."""

    columns: ClassVar[tuple[Column, ...]] = (
        IMAGE,
        replace(TEXT, parse=_parse_sentence),
        *SHARED_COLUMNS,
        replace(CHOICES, parse=list_of(_parse_sentence)),
        CHOICE_IDS,
        replace(CHOICES, name="rationales", parse=list_of(_parse_sentence), stand_in="rationale_ids"),
        replace(CHOICE_IDS, name="rationale_ids"),
        label_column("label"),
        label_column("rationale_label"),
        Column("objects", CHOICES.type, list_of(parse_text), separable=True),
    )
    added_tokens = PERSON_TOKENS

    def prepare(self, examples: Examples) -> Examples:
        for column, _ in SEGMENTS:
            cells = examples.values(column)
            for index, objects in enumerate(examples.each("objects")):
                try:
                    cells[index] = _name_objects(cells[index], objects or [])
                except IndexError:
                    raise UserError(
                        f"{examples.where(index)}: `{column}` refers to an object that the row's `objects` do not list."
                    ) from None
            examples = examples.with_column(column, pa.array(cells, examples.table[column].type))
        examples = resolve_labels(examples, "label", *SEGMENTS[1])
        return resolve_labels(examples, "rationale_label", *SEGMENTS[2])


def vcr_credits(predictions: Sequence[Mapping[str, Any]], references: Sequence[Mapping[str, int]]) -> Credits:
    pairs = list(zip(predictions, references, strict=True))
    answers = np.array([np.argmax(p["answer_scores"]) == r["label"] for p, r in pairs])
    rationales = np.array([np.argmax(p["rationale_scores"][r["label"]]) == r["rationale_label"] for p, r in pairs])
    return {"q_a": answers, "qa_r": rationales, "q_ar": answers & rationales}


@dataclass
class VcrCollator(MultipleChoiceCollator):
    """To train, a question is two rows of the batch: Q→A, and QA→R with the right answer.

    To predict, it is one row: its answers, then its rationales for each answer in turn.
    """

    segments = SEGMENTS

    def collate(self, examples: Examples, batch: Batch, objective: str) -> Inputs:
        rows, labels = list[list[Segments]](), []
        tokens = self.segment_tokens(examples, batch.indices)
        for row, (question, answers, rationales) in zip(examples.rows(batch.indices), tokens, strict=True):
            rows.append([(question, answer) for answer in answers])
            rows.append([(question, answers[row["label"]], rationale) for rationale in rationales])
            labels += [row["label"], row["rationale_label"]]
        photos = self.photo_inputs(examples, examples.photos[batch.indices, 0].repeat(2))
        return self.pad_choices(rows) | photos | {"labels": torch.tensor(labels)}

    def text_inputs(self, examples: Examples, indices: np.ndarray, seeds: np.ndarray | None = None) -> Inputs:
        rows: list[list[Segments]] = [
            [(question, answer) for answer in answers]
            + [(question, answer, rationale) for answer in answers for rationale in rationales]
            for question, answers, rationales in self.segment_tokens(examples, indices)
        ]
        return self.pad_choices(rows)

    def lengths(self, examples: Examples, indices: np.ndarray) -> np.ndarray:
        return super().lengths(examples, indices) * (1 + self.choice_counts(examples, indices, 2))

    def training_lengths(self, examples: Examples, batch: Batch, objective: str) -> np.ndarray:
        rows = self.choice_counts(examples, batch.indices) + self.choice_counts(examples, batch.indices, 2)
        return Collator.lengths(self, examples, batch.indices) * rows


class Vcr(VcrTable):
    name = "vcr"
    model_class = UniterForMultipleChoice
    collator_class = VcrCollator
    metric_class = "VcrMetric"
    submission_suffix = ".csv"
    purpose = "chooses an answer to a question about a photo, and a reason for that answer"
    sample_text, reading = MultipleChoice.sample_text, MultipleChoice.reading

    def metric_names(self, collator: Collator, examples: Examples) -> list[str]:
        return ["q_ar", "q_a", "qa_r"]

    def headline(self, metrics: Metrics) -> dict[str, float]:
        return {name: metrics[name] for name in ("q_ar", "q_a", "qa_r")}

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        (row,) = examples.rows([index])
        answers, rationales = (len(row[texts] or row[ids]) for texts, ids in SEGMENTS[1:])
        by_answer = logits[answers : answers * (1 + rationales)].view(answers, rationales)
        label = int(logits[:answers].argmax())
        return {
            "label": label,
            "rationale_label": int(by_answer[label].argmax()),
            "answer_scores": logits[:answers].tolist(),
            "rationale_scores": by_answer.tolist(),
        }

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        (row,) = examples.rows([index])
        by_answer = torch.tensor(self.decode(logits, examples, index, config)["rationale_scores"])
        return [
            answer | {"rationales": ranked_choices(by_answer[answer["index"]], row["rationales"], top_k)}
            for answer in ranked_choices(logits, row["choices"], top_k)
        ]

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        def in_words(answers: list[int], rationales: list[int]) -> list[str]:
            parts = worded(answers, examples.values("choices")), worded(rationales, examples.values("rationales"))
            return [f"{answer}, because {rationale}" for answer, rationale in zip(*parts, strict=True)]

        true = examples.values("label"), examples.values("rationale_label")
        chosen = [p["label"] for p in predictions], [p["rationale_label"] for p in predictions]
        credits = vcr_credits(predictions, examples.table.select(["label", "rationale_label"]).to_pylist())
        confidence = [sureness(prediction["answer_scores"]) for prediction in predictions]
        return Judgement(credits["q_ar"], confidence, in_words(*chosen), in_words(*true), means_of(credits))

    def write(self, predictions: list[Record], examples: Examples, path: Path) -> None:
        shapes = {np.shape(record["rationale_scores"]) for record in predictions if "error" not in record}
        if len(shapes) > 1:
            raise UserError("The leaderboard's CSV needs the same number of choices in every row. Use a .jsonl file.")
        answers, rationales = shapes.pop() if shapes else (0, 0)
        header = ["annot_id", *(f"answer_{answer}" for answer in range(answers))]
        header += [f"rationale_conditioned_on_a{a}_{r}" for a in range(answers) for r in range(rationales)]
        if all(re.fullmatch(r"\w+-\d+", str(prediction["id"])) for prediction in predictions):
            predictions = sorted(predictions, key=lambda prediction: int(prediction["id"].split("-")[1]))
        write_csv([header, *map(_leaderboard_row, predictions)], path)


def _leaderboard_row(record: Record) -> list[object]:
    if "error" in record:
        return [record["id"], record["error"]]
    return [record["id"], *record["answer_scores"], *np.ravel(record["rationale_scores"]).tolist()]


@dataclass
class VcrPreTrainingCollator(PreTrainingCollator):
    """The text is the question with its right answer and, for half of the examples in training, its right rationale."""

    objectives: Mapping[str, float] = field(default_factory=lambda: {"mlm": 2, "mrfr": 1, "mrc_kl": 1})

    segments = SEGMENTS

    def text_inputs(self, examples: Examples, indices: np.ndarray, seeds: np.ndarray | None = None) -> Inputs:
        if (missing := examples.targets_missing_at) is not None:
            raise UserError(f"{examples.where(missing)}: the second stage needs `label` and `rationale_label`.")
        tokens, rows = self.segment_tokens(examples, indices), []
        for place, row in enumerate(examples.rows(indices)):
            question, answers, rationales = tokens[place]
            segments = [question, answers[row["label"]], rationales[row["rationale_label"]]]
            without_rationale = seeds is not None and int(seeds[place]) % 2
            rows.append(segments[: 2 if without_rationale else 3])
        return self.pad_texts(rows, separators_lead=False)


class VcrPreTraining(VcrTable, PreTraining):
    name = "vcr-pretrain"
    collator_class = VcrPreTrainingCollator
    settings = OBJECTIVE_SETTINGS
    matches = False
    input_targets = ("label", "rationale_label")
    purpose = "is a start for fine-tuning on VCR, after a second stage of pre-training"

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> Options:
        types = {"type_vocab_size": UniterForMultipleChoice.num_types}
        return super().configure(examples, settings, previous) | types
