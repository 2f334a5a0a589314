"""The tasks' metrics as `evaluate.Metric`s. Each is in percent, except the errors of regression."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import evaluate
import numpy as np
from datasets import Features, List, Value
from scipy.stats import rankdata

from .nlvr2 import sentence_group
from .recall import recalls
from .referring import RIGHT_IOU, box_iou
from .vqa_scoring import answer_accuracy

INTEGER, NUMBER, TEXT = Value("int64"), Value("float64"), Value("string")
Figures = dict[str, float]


def _percent(values: Any) -> float:
    return 100 * float(np.mean(values))


class _Metric(evaluate.Metric):
    # The (predictions, references) forms that the metric takes.
    forms: ClassVar[list[tuple[Any, Any]]]

    def _info(self) -> evaluate.MetricInfo:
        features = [Features(predictions=form[0], references=form[1]) for form in self.forms]
        return evaluate.MetricInfo(
            description=type(self).__doc__, citation="", features=features if len(features) > 1 else features[0]
        )


class Accuracy(_Metric):
    """Predictions and references are class indices."""

    forms = [(INTEGER, INTEGER)]

    def _compute(self, predictions: list[int], references: list[int]) -> Figures:
        return {"accuracy": _percent(np.equal(predictions, references))}


class VqaAccuracy(_Metric):
    """Predictions are answers, and references every annotator's. `groups`, such as answer types, add a figure each."""

    forms = [(TEXT, List(TEXT))]

    def _compute(
        self, predictions: list[str], references: list[list[str]], groups: Sequence[str] | None = None
    ) -> Figures:
        earned = {"accuracy": list(map(answer_accuracy, predictions, references))}
        for group, score in zip(groups or [], earned["accuracy"], strict=groups is not None):
            earned.setdefault(f"accuracy_{group}", []).append(score)
        # Two decimals with halves rounded up, as the official scorer prints them.
        return {name: math.floor(100 * _percent(scores) + 0.5 + 1e-9) / 100 for name, scores in earned.items()}


class Nlvr2Metric(_Metric):
    """Labels are 0 or 1. Consistency groups by the official `identifiers` or, where they are not, by `sentences`."""

    forms = [(INTEGER, INTEGER)]

    def _compute(
        self,
        predictions: list[int],
        references: list[int],
        identifiers: Sequence[Any],
        sentences: Sequence[Any] | None = None,
    ) -> Figures:
        right = np.equal(predictions, references)
        groups: dict[str, bool] = defaultdict(lambda: True)
        for identifier, sentence, is_right in zip(identifiers, sentences or identifiers, right, strict=True):
            groups[sentence_group(identifier, sentence)] &= is_right
        return {"accuracy": _percent(right), "consistency": _percent(list(groups.values()))}


class VcrMetric(_Metric):
    """Predictions have `answer_scores` and, for each answer, `rationale_scores`; references have both labels."""

    forms = [
        (
            {"answer_scores": List(NUMBER), "rationale_scores": List(List(NUMBER))},
            {"label": INTEGER, "rationale_label": INTEGER},
        )
    ]

    def _compute(self, predictions: list[dict[str, Any]], references: list[dict[str, int]]) -> Figures:
        pairs = list(zip(predictions, references, strict=True))
        answers = np.array([np.argmax(p["answer_scores"]) == r["label"] for p, r in pairs])
        rationales = np.array([np.argmax(p["rationale_scores"][r["label"]]) == r["rationale_label"] for p, r in pairs])
        return {"q_a": _percent(answers), "qa_r": _percent(rationales), "q_ar": _percent(answers & rationales)}


class Recall(_Metric):
    """A prediction is one text's score for every image; its reference is the index of its own image."""

    forms = [(List(NUMBER), INTEGER)]

    def _compute(self, predictions: list[list[float]], references: list[int]) -> Figures:
        return recalls(np.array(list(predictions)), np.array(references))


class BoxAccuracy(_Metric):
    """Predictions and references are pixel xyxy boxes. A prediction is right if its IoU exceeds 0.5."""

    forms = [(List(NUMBER), List(NUMBER))]

    def _compute(self, predictions: list[list[float]], references: list[list[float]]) -> Figures:
        return {"accuracy": _percent(box_iou(list(predictions), list(references)) > RIGHT_IOU)}


class ClassificationMetric(_Metric):
    """Class probabilities against an index (one label) or zeros and ones (several), or a number against a number."""

    forms = [(List(NUMBER), INTEGER), (List(NUMBER), List(NUMBER)), (NUMBER, NUMBER)]

    def _compute(self, predictions: list[Any], references: list[Any]) -> Figures:
        scores, truth = np.array(list(predictions)), np.array(list(references))
        if scores.ndim == 1:
            return {
                "mse": float(np.mean((scores - truth) ** 2)),
                "mae": float(np.mean(abs(scores - truth))),
                "pearson": _correlation(scores, truth),
                "spearman": _correlation(rankdata(scores), rankdata(truth)),
            }
        classes = np.arange(scores.shape[1])
        chosen = scores.argmax(1)[:, None] == classes if truth.ndim == 1 else scores > 0.5
        truth = truth[:, None] == classes if truth.ndim == 1 else truth > 0.5
        mentions = chosen.sum(0) + truth.sum(0)
        f1 = 2 * (chosen & truth).sum(0)[mentions > 0] / mentions[mentions > 0]
        # A class that is always or never true has no ROC curve; if all are so, the result is chance.
        areas = [_area_under_roc(scores[:, c], truth[:, c]) for c in classes if 0 < truth[:, c].sum() < len(truth)]
        return {
            "accuracy": _percent((chosen == truth).all(1)),
            "macro_f1": _percent(f1) if len(f1) else 0.0,
            "auroc": _percent(areas or 0.5),
        }


def _area_under_roc(scores: np.ndarray, truth: np.ndarray) -> float:
    positives, negatives = truth.sum(), (~truth).sum()
    return float((rankdata(scores)[truth].sum() - positives * (positives + 1) / 2) / (positives * negatives))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return 100 * float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else 0.0
