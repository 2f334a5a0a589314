"""A user's own labels: one for each example, several, or a number; and classifying by their names alone."""

import logging
import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional

from ..data.examples import Examples
from ..data.tables import (
    IMAGE,
    TEXT,
    Column,
    as_list,
    label_indices,
    merge_spellings,
    parse_number,
    parse_text,
    plain_label,
    separated,
)
from ..model.configuration_uniter import UniterConfig
from ..model.grounding import Grounding, Truth
from ..model.modeling_uniter import CONTRASTIVE_TEMPERATURE, UniterForSequenceClassification
from ..model.packing import TextInputs
from ..runtime.errors import UserError
from ..runtime.options import Options, Share, one_of
from .collator import Collator, Row
from .recall import Reranking, embed_photos, embed_texts, score_pairs, shortlist_of
from .running import EVALUATION_TOKENS, Inputs, Network
from .task import (
    SHARED_COLUMNS,
    Judgement,
    LabellingTask,
    Record,
    Setting,
    Settings,
    by_agreement,
    label_fields,
    sigmoid_divergence,
)

logger = logging.getLogger(__name__)

PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")
SINGLE, MULTIPLE, REGRESSION = PROBLEM_TYPES
BALANCE = 0.5
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_COMMA_NUMBER = r"[-+]?\d+,\d+"

TEMPLATE = "a photo of {}"
MOST_LABELS = 10_000
PAIRS_AT_ONCE = 1 << 16
ALL_UP_TO, LABELS_IN_A_ROUND, MOST_SCORED = 16, 8, 64
DOUBT = 0.75  # how much further than any so far the joint model may raise a label, as a share of the range so far
CLAIM_WEIGHT, CLASS_WEIGHT = 10.0, 2.0  # of the starter's log-probability, beside the dual encoder's logit


class Label(TypedDict):
    values: list[str]
    is_list: bool


def _parse_label(cell: object) -> Label:
    items = as_list(cell)
    return {"values": [parse_text(item) for item in ([cell] if items is None else items)], "is_list": items is not None}


def _problem_of(config: UniterConfig) -> str:
    return config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE)


def _names(label: Label, problem: str, whole: Container[str]) -> list[str]:
    """`whole` has the plain labels that are one name, whatever marks are in them."""
    if problem == MULTIPLE and not label["is_list"] and plain_label(label["values"][0]) not in whole:
        return separated(label["values"][0])
    return label["values"]


def _infer_problem(examples: Examples) -> str:
    labels = examples.values("label")
    if any(label["is_list"] for label in labels):
        return MULTIPLE
    if examples.class_names("label"):
        return SINGLE
    values = [plain_label(label["values"][0]) for label in labels]
    numeric = [bool(re.fullmatch(_NUMBER, value)) for value in values]
    fractional = [is_number and not float(value).is_integer() for value, is_number in zip(values, numeric, strict=True)]
    if all(numeric):
        return REGRESSION if any(fractional) else SINGLE
    labels_with_part = Counter(part for value in set(values) for part in set(separated(value)))
    has_fractions, is_json = any(fractional), examples.reading.get("is_json")
    for index, value in enumerate(values):
        parts = [value] if is_json else separated(value)
        if re.fullmatch(_COMMA_NUMBER, value) or (has_fractions and not numeric[index]):
            raise UserError(
                f"{examples.where(index)}: the label '{value}' could be a class name, several labels or a mistyped "
                f"number. Correct it, or say which with --problem-type ({', '.join(PROBLEM_TYPES)})."
            )
        # A comma alone is no sign of a list: ImageNet has "tench, Tinca tinca".
        if len(parts) > 1 and (re.search("[;|]", value) or any(labels_with_part[part] > 1 for part in parts)):
            raise UserError(
                f"{examples.where(index)}: '{value}' could be the {len(parts)} labels {parts} (--problem-type "
                f"{MULTIPLE}) or one class name (--problem-type {SINGLE}). Say which."
            )
    return SINGLE


def _offsets(found: Counter[str], names: Sequence[str], rows: int, problem: str, balance: float) -> list[float]:
    """Logit adjustment (Menon et al., 2021): the loss supplies some of each prior, so that is not learnt."""
    counts = {plain_label(name): count for name, count in found.items()}
    shares = np.array([counts.get(plain_label(name), 0) + 1 for name in names]) / (rows + 2)
    priors = np.log(shares / shares.max()) if problem == SINGLE else np.log(shares / (1 - shares).clip(1 / rows))
    return (balance * priors).tolist()


def encoded_labels(examples: Examples, config: UniterConfig) -> np.ndarray:
    """N class indices, N,C zeros and ones, or N numbers."""
    problem, indices = _problem_of(config), label_indices(config.id2label)

    def encode(label: Label) -> float | np.ndarray:
        names = _names(label, problem, indices)
        if problem != MULTIPLE and len(names) != 1:
            raise UserError(f"the model takes one label for each example, not {len(names)}")
        if problem == REGRESSION:
            if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", names[0]):
                raise UserError(f"the comma in '{names[0]}' could mark decimals or thousands; write it with a point")
            return parse_number(names[0].replace(",", ".") if re.fullmatch(_COMMA_NUMBER, names[0]) else names[0])
        if unknown := [name for name in names if plain_label(name) not in indices]:
            raise UserError(f"the label '{unknown[0]}' is not one of the model's: {', '.join(config.label2id):.200}")
        chosen = [indices[plain_label(name)] for name in names]
        return chosen[0] if problem == SINGLE else np.isin(np.arange(config.num_labels), chosen)

    def compute() -> np.ndarray:
        rows = []
        for index, label in enumerate(examples.each("label")):
            try:
                rows.append(encode(label))
            except UserError as error:
                raise UserError(f"{examples.where(index)}: {error}.") from error
        return np.array(rows, np.int64 if problem == SINGLE else np.float32)

    return examples.memo(("labels", problem, *indices), compute)


@dataclass
class ClassificationCollator(Collator):
    """Labels follow `config.problem_type` and `config.id2label`. A row without text gets an empty sentence."""

    def from_plain_rows(self, rows: Sequence[Row]) -> Inputs:
        """A dataset's rows give a `ClassLabel` as its index."""
        names = self.config.labels
        has_names = _problem_of(self.config) == SINGLE and not any(map(str.isdecimal, names))
        if has_names and "region_features" not in rows[0]:
            indices = range(len(names))
            rows = [{**row, "label": names[int(row["label"])]} if row.get("label") in indices else row for row in rows]
        return super().from_plain_rows(rows)

    def labels(self, examples: Examples, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(encoded_labels(examples, self.config)[indices])


class Classification(LabellingTask):
    name = "classification"
    columns = (
        IMAGE,
        replace(TEXT, required=False),
        *SHARED_COLUMNS,
        Column("label", pa.struct({"values": pa.list_(pa.string()), "is_list": pa.bool_()}), _parse_label, target=True),
    )
    model_class = UniterForSequenceClassification
    collator_class = ClassificationCollator
    metric_class = "ClassificationMetric"
    settings = {
        "problem_type": Setting(one_of(*PROBLEM_TYPES), f"{', '.join(PROBLEM_TYPES)}; default: by the labels"),
        "balance": Setting(Share, f"how far rare labels count as frequent ones do, from 0 to 1; default: {BALANCE}"),
    }
    labels_are_closed = names_its_logits = True
    purpose = "gives a photo, with or without a sentence, the labels or the number that it was trained on"
    reading = "dict(zip(model.config.id2label.values(), logits[0].tolist()))"

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> Options:
        problem = settings.get("problem_type") or _infer_problem(examples)
        if problem == REGRESSION:
            return {"problem_type": problem} | label_fields(["value"])
        labels = examples.values("label")
        has_lists = examples.reading.get("is_json") and any(label["is_list"] for label in labels)
        whole = {plain_label(name) for label in labels if has_lists or label["is_list"] for name in label["values"]}
        found = merge_spellings(name for label in labels for name in _names(label, problem, whole))
        numeric = all(re.fullmatch(_NUMBER, name) for name in found)
        names = sorted(map(plain_label, found), key=float) if numeric else sorted(found, key=str.casefold)
        if declared := examples.class_names("label"):
            names = declared + [name for name in names if plain_label(name) not in set(map(plain_label, declared))]
        is_same_kind = previous is not None and previous.problem_type == problem
        if previous and is_same_kind and set(map(plain_label, names)) <= set(label_indices(previous.id2label)):
            names = list(previous.labels)
        if len(names) < (2 if problem == SINGLE else 1):
            raise UserError(f"{examples.where(0)} and on: classifying needs at least two different labels.")
        if not previous or tuple(names) != previous.labels:
            kind = problem.replace("_", " ").capitalize()
            logger.info("%s with %d labels: %.200s", kind, len(names), ", ".join(names))
        offsets = _offsets(found, names, len(examples), problem, settings.get("balance", BALANCE))
        return {"problem_type": problem} | label_fields(names) | {"label_offsets": offsets}

    def check(self, collator: Collator, examples: Examples, targets: bool) -> None:
        super().check(collator, examples, targets)
        if targets:
            encoded_labels(examples, collator.config)

    def metric_names(self, collator: Collator, examples: Examples) -> list[str]:
        if _problem_of(collator.config) == REGRESSION:
            return ["mse", "mae", "pearson", "spearman"]
        return ["accuracy", "macro_f1", "auroc"]

    def probabilities(self, logits: torch.Tensor, config: UniterConfig) -> torch.Tensor:
        """For regression, the value itself."""
        return {SINGLE: logits.softmax(0), MULTIPLE: logits.sigmoid(), REGRESSION: logits}[_problem_of(config)]

    def soft_loss(
        self, student: torch.Tensor, teacher: torch.Tensor, temperature: float, objective: str, config: UniterConfig
    ) -> torch.Tensor:
        if _problem_of(config) == REGRESSION:
            return (student - teacher).square().mean()
        if _problem_of(config) == MULTIPLE:
            return sigmoid_divergence(student, teacher, temperature) / student.shape[1]
        return super().soft_loss(student, teacher, temperature, objective, config)

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        problem = _problem_of(config)
        if problem == REGRESSION:
            return {"value": float(logits[0])}
        probabilities = dict(zip(config.labels, self.probabilities(logits, config).tolist(), strict=True))
        chosen = [name for name, share in probabilities.items() if share > 0.5]
        label = config.id2label[int(logits.argmax())] if problem == SINGLE else chosen
        return {"label": label, "probabilities": probabilities}

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        from .metrics import probability_figures, regression_figures

        problem, truth, names = _problem_of(config), encoded_labels(examples, config), np.array(config.labels)
        if problem == REGRESSION:
            values = np.array([prediction["value"] for prediction in predictions])
            errors = np.abs(values - truth)
            return Judgement(
                errors == 0,
                errors.tolist(),
                values.round(4).tolist(),
                truth.astype(float).round(4).tolist(),
                lambda rows: regression_figures(values[rows], truth[rows]),
            )
        shares = np.array([list(prediction["probabilities"].values()) for prediction in predictions])
        given = [prediction["label"] for prediction in predictions]
        if problem == SINGLE:
            judged = by_agreement(given, names[truth].tolist(), shares.max(1).tolist(), True)
        else:
            true_names = [names[row > 0].tolist() for row in truth]
            judged = by_agreement(given, true_names, np.abs(shares - truth).max(1).tolist(), True)
        return replace(judged, figures=lambda rows: probability_figures(shares[rows], truth[rows]))


def _truth_weights(model: Network, collator: Collator, labels: Examples) -> torch.Tensor:
    """How far the starter's verdict on each sentence counts: as far as it knows more than the dual encoder does.

    That is blind to number, place and absence. Of a noun that the detector lacks, the starter knows nothing more,
    unless it was fine-tuned. An export cannot say what a sentence claims.
    """
    if not Truth.is_on(model):
        return torch.ones(len(labels))

    def read(inputs: Inputs) -> torch.Tensor:
        claims = Grounding.on(model.uniter).read(TextInputs.of(inputs), model.uniter)
        is_counted = (claims.counts[..., 0] > 0.5) | (claims.counts[..., 1:].amin(2) < 0.5)
        is_claimed = is_counted | (claims.has_place > 0.5) | (claims.relation[..., 0] < 0.5)
        is_class = (claims.exact >= claims.is_thing / 2).all(1) & (claims.says_more[:, 0] < 0.5)
        return torch.stack([(is_claimed * claims.is_thing).amax(1), is_class], 1)

    is_claim, is_class = embed_texts(model, collator, labels, read).T
    if is_claim.mean() >= 0.5:  # "a hat" beside "no hat" is a claim too
        is_claim = torch.ones_like(is_claim)
    least = float(Truth.on(model).joint_always != 0)
    return torch.maximum(CLAIM_WEIGHT * is_claim, CLASS_WEIGHT * is_class).clamp(min=least)


def label_logits(
    model: Network, collator: Collator, examples: Examples, sentences: Sequence[str], tokens: int = EVALUATION_TOKENS
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows,labels twice: logits for a softmax, and the joint model's logits, which are NaN where it did not run.

    The shortlist's vectors rank every label. The joint model scores a photo's best, in rounds, while the next could
    still lead. The rest keep their order below those, as in search. A model with no shortlist scores every pair.
    """
    photos, count, reranking = len(examples.keys), len(sentences), Reranking.of(model.config)
    # One table in which the first rows have each label's text, and each photo, once.
    rows, firsts = np.arange(max(photos, count)), np.unique(examples.photos[:, 0], return_index=True)[1]
    table = examples.select(firsts[rows % photos]).with_column("text", pa.array(sentences).take(rows % count))
    table = table.with_column("image", examples.keys.take(rows % photos))
    joint, own = torch.full((photos, count), torch.nan), torch.from_numpy(examples.photos[:, 0].astype(np.int64))

    def score(chosen: torch.Tensor, labels: torch.Tensor) -> None:
        pairs = labels.flatten().numpy(), chosen.repeat_interleave(labels.shape[1]).numpy()
        joint[chosen[:, None], labels] = score_pairs(model, collator, table, *pairs, tokens).view(labels.shape)

    if not shortlist_of(model).is_fitted:
        for part in torch.arange(photos).split(PAIRS_AT_ONCE // count + 1):
            score(part, torch.arange(count).expand(len(part), -1))
        return joint[own], joint[own]
    labels = table.select(np.arange(count))
    scale = 1 / (reranking.weight if reranking.replaces else CONTRASTIVE_TEMPERATURE)
    rough = scale * embed_photos(model, collator, table) @ embed_texts(model, collator, labels).T
    weights = _truth_weights(model, collator, labels) if model.config.is_grounded else None
    order, pending = rough.argsort(dim=1, descending=True, stable=True), torch.arange(photos)
    logits, step = rough.clone(), count if count <= ALL_UP_TO else LABELS_IN_A_ROUND
    for end in range(step, min(count, MOST_SCORED) + step, step):
        score(pending, order[pending, end - step : end])
        places = pending[:, None], order[pending, :end]
        if weights is None:
            changes = scale * reranking.weight * joint[places] - reranking.replaces * rough[places]
            most = changes.amax(1) + DOUBT * (changes.amax(1) - changes.amin(1))
        else:
            changes, most = weights[places[1]] * functional.logsigmoid(joint[places]), torch.zeros(())
        logits[pending] = rough[pending] + changes.amin(1, keepdim=True)
        logits[places] = rough[places] + changes
        hope = rough[pending, order[pending, min(end, count - 1)]] + most
        if not len(pending := pending[hope > logits[places].amax(1)]):
            break
    if weights is not None:  # where all are claims, their shares follow the starter's probabilities
        logits /= weights.min().clamp(min=1)
    return logits[own], joint[own]


class ZeroShot(Classification):
    """It reads and answers as `classification` does, so its own config stands in for the model's."""

    name = "retrieval"

    def __init__(self, labels: str | Sequence[object], template: str = TEMPLATE) -> None:
        given = separated(labels) if isinstance(labels, str) else [str(label).strip() for label in labels]
        names = list({plain_label(name): name for name in given if name}.values())
        if not 2 <= len(names) <= MOST_LABELS or "{}" not in template:
            raise UserError(f"Give 2 to {MOST_LABELS:,} different labels, and a template that holds {{}}.")
        self.names, self.sentences = names, [template.replace("{}", name.replace("_", " ")) for name in names]
        self.config = UniterConfig(problem_type=SINGLE, **label_fields(names))

    def check(self, collator: Collator, examples: Examples, targets: bool) -> None:
        if targets:
            self.require_targets(examples)
            encoded_labels(examples, self.config)

    def predict(
        self, model: Network, collator: Collator, examples: Examples, tokens: int, with_logits: bool = False
    ) -> list[Record]:
        logits, joint = label_logits(model, collator, examples, self.sentences, tokens)
        best, records = logits.argmax(1), []
        matches = joint[torch.arange(len(best)), best].sigmoid().tolist()
        for row, scores, place, match in zip(examples.rows(np.arange(len(best))), logits, best, matches, strict=True):
            shares = dict(zip(self.names, scores.softmax(0).tolist(), strict=True))
            shown = {"logits": dict(zip(self.names, scores.tolist(), strict=True))} if with_logits else {}
            records.append(
                {"id": row["id"], "label": self.names[place], "match": match, "probabilities": shares} | shown
            )
        return records

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        return super().judge(predictions, examples, self.config)
