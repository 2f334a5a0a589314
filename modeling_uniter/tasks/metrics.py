"""The tasks' metrics as `evaluate.Metric`s. Each is in percent, except the errors of regression."""

from collections.abc import Sequence
from typing import Any, ClassVar

import evaluate
import numpy as np
from datasets import Features, List, Value
from numpy.typing import ArrayLike
from scipy import stats
from sklearn import metrics

from .choice import vcr_credits
from .reasoning import nlvr2_credits
from .recall import recalls
from .referring import RIGHT_IOU, box_iou
from .task import Figures
from .vqa import official_figures, vqa_credits

INTEGER, NUMBER, TEXT = Value("int64"), Value("float64"), Value("string")


def _percent(values: ArrayLike) -> float:
    return 100 * float(np.nanmean(np.asarray(values)))


class _Metric(evaluate.Metric):
    # The (predictions, references) forms that the metric takes.
    forms: ClassVar[list[tuple[object, object]]]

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
        return official_figures(vqa_credits(predictions, references, groups))


class Nlvr2Metric(_Metric):
    """Labels are 0 or 1. Consistency groups by the official `identifiers` or, where they are not, by `sentences`."""

    forms = [(INTEGER, INTEGER)]

    def _compute(
        self,
        predictions: list[int],
        references: list[int],
        identifiers: Sequence[object],
        sentences: Sequence[object] | None = None,
    ) -> Figures:
        credits = nlvr2_credits(np.equal(predictions, references), identifiers, sentences or identifiers)
        return {name: _percent(values) for name, values in credits.items()}


class VcrMetric(_Metric):
    """Predictions have `answer_scores` and, for each answer, `rationale_scores`; references have both labels."""

    forms = [
        (
            {"answer_scores": List(NUMBER), "rationale_scores": List(List(NUMBER))},
            {"label": INTEGER, "rationale_label": INTEGER},
        )
    ]

    def _compute(self, predictions: list[dict[str, list]], references: list[dict[str, int]]) -> Figures:
        return {name: _percent(values) for name, values in vcr_credits(predictions, references).items()}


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
    """Class indices or names on both sides; class probabilities against an index (one label) or against zeros and
    ones (several); or, for regression, floats."""

    forms = [(List(NUMBER), INTEGER), (List(NUMBER), List(NUMBER)), (TEXT, TEXT), (NUMBER, NUMBER)]

    def compute(
        self, *, predictions: ArrayLike | None = None, references: ArrayLike | None = None, **options: Any
    ) -> Any:
        """`evaluate` stores indices and floats alike, so their type is noted first."""
        has_floats = any(np.asarray(values).dtype.kind == "f" for values in (predictions, references))
        return super().compute(predictions=predictions, references=references, has_floats=has_floats, **options)

    def _compute(self, predictions: list[object], references: list[object], has_floats: bool) -> Figures:
        scores, truth = np.array(list(predictions)), np.array(list(references))
        if scores.ndim == 2:
            return probability_figures(scores, truth)
        if scores.dtype.kind == "f" and (has_floats or (scores % 1).any() or (truth % 1).any()):
            return regression_figures(scores, truth)
        return _label_figures(scores, truth)


def _label_figures(chosen: np.ndarray, truth: np.ndarray) -> Figures:
    """A class that is neither chosen nor true has no F1."""
    f1 = metrics.f1_score(truth, chosen, average="macro", zero_division=np.nan)
    return {"accuracy": 100 * metrics.accuracy_score(truth, chosen), "macro_f1": 100 * float(np.nan_to_num(f1))}


def probability_figures(scores: np.ndarray, truth: np.ndarray) -> Figures:
    if truth.ndim == 1:
        figures, truth = _label_figures(scores.argmax(1), truth), truth[:, None] == np.arange(scores.shape[1])
    else:  # an empty column, since scikit-learn would take a single one for two classes
        truth = truth > 0.5
        figures = _label_figures(*(np.pad(side, ((0, 0), (0, 1))) for side in (scores > 0.5, truth)))
    # A class that is always or never true has no ROC curve; if all are so, the result is chance.
    areas = [metrics.roc_auc_score(true, its) for true, its in zip(truth.T, scores.T, strict=True) if true.std()]
    return figures | {"auroc": _percent(areas or 0.5)}


def regression_figures(values: np.ndarray, truth: np.ndarray) -> Figures:
    vary = values.std() and truth.std()
    return {
        "mse": metrics.mean_squared_error(truth, values),
        "mae": metrics.mean_absolute_error(truth, values),
        "pearson": 100 * float(stats.pearsonr(values, truth).statistic) if vary else 0.0,
        "spearman": 100 * float(stats.spearmanr(values, truth).statistic) if vary else 0.0,
    }
