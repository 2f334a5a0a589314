"""The rules of the official scorers: VQA's of March 2021, NLVR2's, VCR's, and the original's for boxes."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Credits = dict[str, np.ndarray]  # for each figure, what each example earns: NaN where it does not count

RIGHT_IOU = 0.5
FULL_AGREEMENT = 3
MOST_PERIODS = 32  # the official scorer passes a flag, whose value is 32, as the count of replacements


@cache
def _tables() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("vqa_tables.json").read_text(encoding="utf-8"))


@lru_cache(maxsize=1 << 16)
def normalise_answer(answer: str) -> str:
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


def vcr_credits(predictions: Sequence[Mapping[str, Any]], references: Sequence[Mapping[str, int]]) -> Credits:
    pairs = list(zip(predictions, references, strict=True))
    answers = np.array([np.argmax(p["answer_scores"]) == r["label"] for p, r in pairs])
    rationales = np.array([np.argmax(p["rationale_scores"][r["label"]]) == r["rationale_label"] for p, r in pairs])
    return {"q_a": answers, "qa_r": rationales, "q_ar": answers & rationales}


def box_iou(boxes: ArrayLike, target: ArrayLike) -> np.ndarray:
    """The IoU of pixel xyxy boxes with one target. As in the original, an overlap of one pixel or less is none."""
    boxes, target = np.asarray(boxes, np.float64), np.asarray(target, np.float64)
    sides = np.minimum(boxes[..., 2:], target[..., 2:]) - np.maximum(boxes[..., :2], target[..., :2])
    overlap = np.where((sides > 1).all(-1), sides.prod(-1), 0)
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1) + (target[..., 2:] - target[..., :2]).prod(-1)
    return overlap / np.maximum(areas - overlap, 1e-12)
