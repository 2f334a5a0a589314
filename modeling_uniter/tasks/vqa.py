"""Visual question answering."""

import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pydantic import PositiveInt

from ..data.examples import Examples
from ..data.table_files import as_number, in_index_order, read_list, write_document
from ..data.tables import Column, as_list, label_indices, merge_spellings, parse_number, parse_text, plain_label
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterForVisualQuestionAnswering
from ..runtime.errors import UserError
from ..runtime.options import Options
from .collator import Collator
from .task import (
    ANCHORED_START,
    Credits,
    Figures,
    Judgement,
    LabellingTask,
    Metrics,
    Record,
    Setting,
    Settings,
    Task,
    label_fields,
    means_of,
)

logger = logging.getLogger(__name__)

HEADERS = ("answer", "answers", "answer_text")
OFFICIAL_ANSWER_COUNT = 3129
CHECKED_ROWS = 20_000
FULL_AGREEMENT = 3
MOST_PERIODS = 32  # the official scorer passes a flag, whose value is 32, as the count of replacements


@cache
def _tables() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("vqa_tables.json").read_text(encoding="utf-8"))


@lru_cache(maxsize=1 << 16)
def normalise_answer(answer: str) -> str:
    """As the official scorer of March 2021 does."""
    tables = _tables()
    has_thousands = re.search(r"[0-9],[0-9]", answer)
    plain = answer
    for mark in tables["punctuation"]:
        touches_space = f"{mark} " in answer or f" {mark}" in answer
        plain = plain.replace(mark, "" if touches_space or has_thousands else " ")
    plain = re.sub(r"\.(?![0-9])", "", plain, count=MOST_PERIODS)
    words = (tables["number_words"].get(word, word) for word in plain.lower().split())
    return " ".join(tables["contractions"].get(word, word) for word in words if word not in tables["articles"])


def agreement_score(matches: int, annotators: int) -> float:
    """The mean, over leaving out each annotator, of min(1, matches among the others / 3).

    That could never reach 1 with three annotators or fewer, so there it is the share who agree.
    """
    if annotators <= FULL_AGREEMENT:
        return matches / annotators
    without_a_match, without_another = (min(max(count, 0), FULL_AGREEMENT) for count in (matches - 1, matches))
    return (matches * without_a_match + (annotators - matches) * without_another) / (annotators * FULL_AGREEMENT)


def answer_accuracy(prediction: str, answers: Sequence[str]) -> float:
    prediction, *given = (text.replace("\n", " ").replace("\t", " ").strip() for text in (prediction, *answers))
    if len(set(given)) > 1 or len(given) <= FULL_AGREEMENT:  # a unanimous panel is matched to the letter
        prediction, *given = map(normalise_answer, (prediction, *given))
    return agreement_score(given.count(prediction), len(given))


def vqa_credits(predictions: Iterable[str], references: Iterable[list[str]], groups: Sequence[str] | None) -> Credits:
    """`groups`, such as answer types, add a figure each."""
    credit, kinds = np.array(list(map(answer_accuracy, predictions, references))), np.array(groups or [])
    by_group = {f"accuracy_{kind}": np.where(kinds == kind, credit, np.nan) for kind in dict.fromkeys(groups or [])}
    return {"accuracy": credit} | by_group


def official_figures(credits: Credits) -> Figures:
    """Two decimals with halves rounded up, as the official scorer prints them."""
    return {name: math.floor(10_000 * np.nanmean(earned) + 0.5 + 1e-9) / 100 for name, earned in credits.items()}


def read_answer_list(source: object, encoding: str | None = None) -> list[str]:
    """Answers in index order, from a list, an answer → index map, a file of one of those, or a run folder."""
    name = "The answer list"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.is_dir():
            path = next(path.glob("ans2label.json"), path / "ckpt" / "ans2label.json")
        name, source = str(path), read_list(path, HEADERS, encoding)
    if isinstance(source, Mapping) and (source := in_index_order(source)) is None:
        raise UserError(f"{name} must map answers to the indices from 0, each once.")
    if not isinstance(source, list | tuple) or not source or not all(type(a) in (str, int) for a in source):
        raise UserError(f"{name} must hold a list of answers, or a map from answer to index.")
    answers = list(map(str, source))
    if repeated := [answer for answer, count in Counter(answers).items() if count > 1]:
        raise UserError(f"{name} has the answer '{repeated[0]}' twice. Remove one.")
    return answers


def respelled(answers: Sequence[str], given: Counter[str]) -> list[str]:
    """As the table spells them: the official scorer gives `Red` nothing where every annotator wrote `red`."""
    spellings = {plain_label(answer): answer for answer, _ in reversed(given.most_common())}
    alike = Counter(map(plain_label, answers))
    return [
        answer if answer in given or alike[plain_label(answer)] > 1 else spellings.get(plain_label(answer), answer)
        for answer in answers
    ]


def _parse_answers(cell: object) -> list[str] | None:
    items = as_list(cell)
    answers = [
        item.get("answer") if isinstance(item, Mapping) else item for item in ([cell] if items is None else items)
    ]
    return [parse_text(answer) for answer in answers] or None


def _parse_scores(cell: object) -> list[tuple[str, float]]:
    scores = json.loads(cell) if isinstance(cell, str) else cell
    if not isinstance(scores, Mapping):
        raise UserError('expected answers with their scores, such as {"yes": 1.0, "no": 0.3}')
    pairs = [(str(answer), parse_number(score)) for answer, score in scores.items() if score is not None]
    if not all(0 <= score <= 1 for _, score in pairs):
        raise UserError("scores must be between 0 and 1")
    return pairs


def soft_scores(row: Record) -> dict[str, float]:
    """Each plain answer's worth as a training target."""
    if row["answers"] is None:
        return {plain_label(answer): score for answer, score in row["answer_scores"]}
    counts = Counter(map(plain_label, row["answers"]))
    return {answer: agreement_score(count, len(row["answers"])) for answer, count in counts.items()}


def _answers_given(examples: Examples) -> Iterator[str]:
    """Each question's different answers."""
    for batch in examples.table.select(["answers", "answer_scores"]).to_batches(10_000):
        for row in batch.to_pylist():
            yield from dict.fromkeys(row["answers"] or dict(row["answer_scores"]))


def _credits(predictions: list[Record], examples: Examples) -> Credits:
    """The official accuracy needs the annotators' answers. Without them, the original validates on the target score."""
    answers = [prediction["answer"] for prediction in predictions]
    if examples.table["answers"].null_count:
        rows = zip(examples.rows(np.arange(len(examples))), answers, strict=True)
        return {"accuracy": np.array([soft_scores(row).get(plain_label(answer), 0) for row, answer in rows])}
    types = None if examples.table["answer_type"].null_count else examples.values("answer_type")
    return vqa_credits(answers, examples.each("answers"), types)


@dataclass
class VqaCollator(Collator):
    """Labels are soft scores over `config.id2label`. Answers outside that list earn nothing."""

    def labels(self, examples: Examples, indices: np.ndarray) -> torch.Tensor:
        targets = torch.zeros(len(indices), self.config.num_labels)
        for target, row in zip(targets, examples.rows(indices), strict=True):
            for answer, score in soft_scores(row).items():
                if answer in self._indices:
                    target[self._indices[answer]] = score
        return targets

    def check_training(self, examples: Examples, mix: Mapping[str, float]) -> None:
        super().check_training(examples, mix)
        rows = examples.rows(np.random.default_rng(0).permutation(len(examples))[:CHECKED_ROWS])
        covered = np.mean([not self._indices.keys().isdisjoint(soft_scores(row)) for row in rows])
        if not covered:
            raise UserError(f"{examples.where(0)} and on: no answer is in the model's answer list. Check --answers.")
        logger.info(
            "%.1f%% of the training questions have an answer in the list of %d.", 100 * covered, len(self._indices)
        )

    @cached_property
    def _indices(self) -> dict[str, int]:
        return label_indices(self.config.id2label)


class Vqa(LabellingTask):
    name = "vqa"
    columns = (
        *Task.columns,
        Column("answers", pa.list_(pa.string()), _parse_answers, target=True, stand_in="answer_scores", separable=True),
        Column("answer_scores", pa.map_(pa.string(), pa.float64()), _parse_scores),
        Column("answer_type", pa.string(), parse_text),
    )
    model_class = UniterForVisualQuestionAnswering
    collator_class = VqaCollator
    metric_class = "VqaAccuracy"
    settings = {
        "answers": Setting(list[str] | dict[str, int] | str, "the answer list: a JSON, text or table file"),
        "max_answers": Setting(PositiveInt, "most answers in a list built from the data"),
        "min_answer_count": Setting(PositiveInt, "questions that an answer needs to enter that list"),
        "vqa_shortcut": Setting(bool, "add a head that reads the embeddings, for small tables", is_addition=True),
        "anchored_start": ANCHORED_START,
    }
    ranked_as = "answer"
    names_its_logits = True
    hub_task = "visual-question-answering"
    has_sigmoids = True
    purpose = "answers a question about a photo, from a fixed list of answers"
    sample_text = 'text="What colour is it?"'

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> Options:
        if "answers" in settings:
            return label_fields(respelled(read_answer_list(settings["answers"]), Counter(_answers_given(examples))))
        if previous is not None and not previous.is_aligned:
            return label_fields(previous.labels)
        counts = merge_spellings(_answers_given(examples))
        frequent = counts.most_common(settings.get("max_answers", OFFICIAL_ANSWER_COUNT))
        answers = [answer for answer, count in frequent if count >= settings.get("min_answer_count", 1)]
        if previous is not None:  # the starter's answers are not the user's
            known = label_indices(previous.id2label)
            answers = respelled(previous.labels, counts) + [one for one in answers if plain_label(one) not in known]
        if not answers:
            raise UserError("No answer is frequent enough for the answer list. Lower --min-answer-count.")
        return label_fields(answers)

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        return {"answer": config.id2label[int(logits.argmax())], "score": float(logits.max().sigmoid())}

    def score(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Metrics:
        credits = _credits(predictions, examples)
        if examples.table["answers"].null_count:
            return {"accuracy": 100 * float(credits["accuracy"].mean()), "scoring": "mean target score"}
        return official_figures(credits)

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        credits, given = _credits(predictions, examples), [plain_label(record["answer"]) for record in predictions]
        worth = map(soft_scores, examples.rows(np.arange(len(examples))))
        best = [max(scores, key=scores.__getitem__, default="") for scores in worth]
        truth = np.where(credits["accuracy"] == 1, given, best).tolist()
        confidence = [record["score"] for record in predictions]
        return Judgement(credits["accuracy"], confidence, given, truth, means_of(credits), has_classes=True)

    def write(self, predictions: list[Record], examples: Examples, path: Path) -> None:
        rows = [
            {"question_id": as_number(record["id"])}
            | {key: record[key] for key in ("answer", "error") if key in record}
            for record in predictions
        ]
        write_document(rows, path)
