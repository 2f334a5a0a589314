"""The base of every task, with its settings and the judgement of its examples."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat, PositiveInt
from torch.nn import functional

from ..data.examples import Examples
from ..data.sampling import cut_by_tokens
from ..data.table_files import write_records
from ..data.tables import EXTRA_IMAGE, ID, IMAGE, INPUT_IDS, TEXT, TOKENIZER, Column
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import PADDING_SCORE, UniterPreTrainedModel, mean_or_zero
from ..runtime.errors import UserError
from ..runtime.options import Options, Share, read_options
from .collator import Collator
from .running import Network, forward, run_batches

Settings = Mapping[str, Any]
Figures = dict[str, float]
Credits = dict[str, np.ndarray]  # for each figure, what each example earns: NaN where it does not count
Record = dict[str, Any]
Metrics = dict[str, Any]

RECIPES = Path(__file__).with_name("recipes")
_NOT_SCORES = "loss$|^train_"  # of a run's result
SHARED_COLUMNS = (ID, EXTRA_IMAGE, INPUT_IDS, TOKENIZER)


class Setting(NamedTuple):
    """An option of a task: a flag, a recipe's key and a keyword alike.

    It goes to the collator's or the config's field of the same name, and to `Task.configure`.

    Args:
        kind: Its type, which may be any that pydantic validates.
        help: What `--help` says of it.
        is_addition: It switches on something that the paper lacks.
    """

    kind: object
    help: str
    is_addition: bool = False


COMMON_SETTINGS = {
    "hidden_dropout_prob": Setting(Share, "dropout on states"),
    "attention_probs_dropout_prob": Setting(Share, "dropout on attention weights"),
    "num_hidden_layers": Setting(PositiveInt, "keep only the start's first so many layers"),
    "max_train_tokens": Setting(PositiveInt, "leave texts with more tokens out of training"),
}
ANCHORED_START = Setting(bool, "fit newly initialised weights to the data before training", is_addition=True)
MARGIN = Setting(NonNegativeFloat, "margin of the ranking loss")


@dataclass
class Judgement:
    """Each sequence has one item for each example.

    Args:
        credit: From 0 to 1. An example is a mistake where it is 0.
        confidence: How sure the model was, on any scale.
        given, truth: What it said, and what is right, for a person to read.
        figures: The task's metrics of the examples at some indices, which may repeat.
        has_classes: `given` and `truth` are class names, or lists of them.
        has_boxes: They are pixel boxes.
        has_photos: They are the keys of photos.
    """

    credit: np.ndarray
    confidence: Sequence[float]
    given: Sequence[object]
    truth: Sequence[object]
    figures: Callable[[np.ndarray], Figures]
    has_classes: bool = field(default=False, kw_only=True)
    has_boxes: bool = field(default=False, kw_only=True)
    has_photos: bool = field(default=False, kw_only=True)

    def mistakes(self) -> np.ndarray:
        """The most confident first."""
        wrong = np.flatnonzero(self.credit == 0)
        return wrong[np.argsort(-np.asarray(self.confidence)[wrong], kind="stable")]


def means_of(credits: Mapping[str, ArrayLike]) -> Callable[[np.ndarray], Figures]:
    """Figures that are means, in percent. An example with NaN does not count towards that figure."""
    table = np.array(list(credits.values()), np.float64)
    values, counts = np.nan_to_num(table), ~np.isnan(table)

    def figures(indices: np.ndarray) -> Figures:
        times = np.bincount(indices, minlength=table.shape[1]).astype(np.float64)
        return dict(zip(credits, (100 * (values @ times) / (counts @ times).clip(1)).tolist(), strict=True))

    return figures


def by_agreement(
    given: Sequence[object], truth: Sequence[object], confidence: Sequence[float], has_classes: bool = False
) -> Judgement:
    credit = np.array([one == other for one, other in zip(given, truth, strict=True)], np.float64)
    return Judgement(credit, confidence, given, truth, means_of({"accuracy": credit}), has_classes=has_classes)


def _by_label(predictions: list[Record], examples: Examples) -> Judgement:
    labels, scores = [record["label"] for record in predictions], [record.get("score", 0.0) for record in predictions]
    return by_agreement(labels, examples.values("label"), scores, has_classes=True)


def softmax_divergence(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """The mean over rows of the KL divergence, where one column is right."""
    ours, theirs = ((logits / temperature).log_softmax(1) for logits in (student, teacher))
    return temperature**2 * mean_or_zero(functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(1))


def sigmoid_divergence(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """The same, summed over columns that are each right or wrong on their own."""
    against_zero = (functional.pad(logits.reshape(-1, 1), (1, 0)) for logits in (student, teacher))
    return softmax_divergence(next(against_zero), next(against_zero), temperature) * student.shape[1]


class Task:
    """What training, evaluation, prediction and the pipeline know of a task. Give a subclass to `register_task`.

    It must have `name`, `model_class` and `decode`. The rest suits a task whose `label` is a class index.

    Attributes:
        name: What commands and checkpoints call it.
        model_class: Its head, a `UniterPreTrainedModel` whose output has `loss` and `logits`.
        columns: Its table's columns. Add your own to these.
        collator_class: The `Collator` that makes its batches.
        settings: Its own options by name, each a `Setting`. Those that every task has are added.
    """

    name: ClassVar[str]
    model_class: ClassVar[type[UniterPreTrainedModel]]
    columns: ClassVar[tuple[Column, ...]] = (IMAGE, TEXT, *SHARED_COLUMNS)
    collator_class: ClassVar[type[Collator]] = Collator
    settings: ClassVar[Mapping[str, Setting]] = {}
    metric_class: ClassVar[str] = "Accuracy"  # what `get_metric` gives, by its name in `metrics`
    also_runs: ClassVar[tuple[str, ...]] = ()  # tasks whose checkpoints can do this one without training
    labels_are_closed: ClassVar[bool] = False  # every label must be known, so rows set aside lend it their names
    names_its_logits: ClassVar[bool] = False  # by `config.id2label`, which comes from the data
    has_sigmoids: ClassVar[bool] = False  # each logit is right or wrong on its own
    added_tokens: ClassVar[tuple[str, ...]] = ()
    submission_suffix: ClassVar[str] = ".json"  # the kind of file that `write` makes
    hub_task: ClassVar[str | None] = None  # its name on the Hub, where `pipeline()` knows it by that name too
    matches: ClassVar[bool] = False  # it scores how well a text fits a photo, so it can search and classify zero-shot
    input_targets: ClassVar[tuple[str, ...]] = ()  # targets that are part of the model's input

    # For model cards: what the model does, the processor's text arguments, and an expression that reads `logits`.
    purpose: ClassVar[str] = "reads a photo together with a sentence"
    sample_text: ClassVar[str] = 'text="a red bus"'
    reading: ClassVar[str] = "logits.argmax(-1).tolist()"

    def __init_subclass__(cls) -> None:
        cls.settings = {**cls.settings, **COMMON_SETTINGS}
        if "task" not in vars(cls.collator_class):
            cls.collator_class.task = cls

    def recipes(self) -> dict[str, Options]:
        """Sets of options by name. `laptop` is the default, and a task that has none takes classification's."""
        shared, own = read_options(RECIPES / "shared.yaml"), RECIPES / f"{self.name}.yaml"
        named = read_options(own if own.exists() else RECIPES / "classification.yaml")
        return {name: shared["laptop" if name == "laptop" else "paper"] | options for name, options in named.items()}

    def without_additions(self, options: Mapping[str, object]) -> Options:
        """The options, less those that switch on what the paper lacks."""
        additions = {name for name, setting in self.settings.items() if setting.is_addition}
        return {name: value for name, value in options.items() if name not in additions}

    def purpose_after(self, objectives: Collection[str]) -> str:
        """`purpose`, for a model that was trained on these."""
        return self.purpose

    def prepare(self, examples: Examples) -> Examples:
        """Checks and conversions that need a whole row."""
        return examples

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> Options:
        """Config fields that follow from the training data. `previous` is the config of a start on the same task."""
        return {}

    def soft_loss(
        self, student: torch.Tensor, teacher: torch.Tensor, temperature: float, objective: str, config: UniterConfig
    ) -> torch.Tensor:
        """The loss against a teacher's logits, on the scale of the head's own loss."""
        divergence = sigmoid_divergence if self.has_sigmoids else softmax_divergence
        return divergence(student.flatten(0, -2), teacher.flatten(0, -2), temperature)

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        """One example's prediction, from its row of the batch's logits."""
        raise NotImplementedError

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        """One example's result in a pipeline, best first."""
        return [self.decode(logits, examples, index, config)]

    def named_logits(self, logits: torch.Tensor, config: UniterConfig) -> object:
        """One example's, without the batch's padding."""
        return logits[logits > PADDING_SCORE / 2].tolist() if logits.ndim == 1 else logits.tolist()

    def predict(
        self, model: Network, collator: Collator, examples: Examples, tokens: int, with_logits: bool = False
    ) -> list[Record]:
        """Every example's prediction, computed in batches of this many padded tokens."""

        def work(indices: np.ndarray) -> dict[int, Record]:
            logits, records = forward(model, collator.inputs(examples, indices)).logits.float().cpu(), {}
            for index, row, own in zip(indices.tolist(), examples.rows(indices), logits, strict=True):
                shown = {"logits": self.named_logits(own, model.config)} if with_logits else {}
                records[index] = {"id": row["id"]} | self.decode(own, examples, index, model.config) | shown
            return records

        batches = cut_by_tokens(collator.lengths(examples, np.arange(len(examples))), tokens)
        records = {index: record for part in run_batches(model, batches, work) for index, record in part.items()}
        return [records[index] for index in range(len(examples))]

    def score(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Metrics:
        """The figures of these predictions, in percent."""
        judges = type(self).judge is not Task.judge
        judged = self.judge(predictions, examples, config) if judges else _by_label(predictions, examples)
        return judged.figures(np.arange(len(examples)))

    def evaluate(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> Metrics:
        return self.score(self.predict(model, collator, examples, tokens), examples, model.config)

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        """How each of them fared. This suits any `score`, and is slow where a task has its own."""
        if type(self).score is Task.score:
            return _by_label(predictions, examples)

        def figures(indices: np.ndarray) -> Figures:
            scored = self.score([predictions[index] for index in indices], examples.select(indices), config)
            return {name: value for name, value in scored.items() if isinstance(value, int | float)}

        credit = np.array([next(iter(figures(one).values())) for one in np.arange(len(examples))[:, None]]) / 100
        targets = examples.table.select([column.name for column in self.columns if column.target]).to_pylist()
        given = [{name: value for name, value in record.items() if name != "id"} for record in predictions]
        return Judgement(credit.round(6) >= 1, (1 - credit).tolist(), given, targets, figures)

    def review(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> tuple[Metrics, Judgement]:
        """The figures of `evaluate`, and how each example fared."""
        predictions = self.predict(model, collator, examples, tokens)
        return self.score(predictions, examples, model.config), self.judge(predictions, examples, model.config)

    def validate(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> Metrics:
        """The figures of `evaluate`, and any others that show the progress of training."""
        return self.evaluate(model, collator, examples, tokens)

    def metric_names(self, collator: Collator, examples: Examples) -> list[str]:
        """The figures that can pick a run's best state. The first does by default."""
        return ["accuracy"]

    def metric_to_follow(self, wanted: str | None, collator: Collator, examples: Examples) -> str:
        names = self.metric_names(collator, examples)
        if (name := (wanted or names[0]).removeprefix("eval_")) not in names:
            raise UserError(f"There is no '{wanted}' to compare. Set metric_for_best_model to: {', '.join(names)}.")
        return name

    def headline(self, metrics: Metrics) -> dict[str, float]:
        """The figures that the paper tabulates for this task."""
        names: list[str] = [name for name in ("accuracy", "spearman") if name in metrics]
        names += [name for name in metrics if isinstance(metrics[name], float) and not re.search(_NOT_SCORES, name)]
        return {self.name: metrics[names[0]]}

    def write(self, predictions: list[Record], examples: Examples, path: Path) -> None:
        """The task's submission format, where it has one. A row without a prediction has `id` and `error`."""
        write_records(predictions, path)

    def check(self, collator: Collator, examples: Examples, targets: bool) -> None:
        """Prediction ignores the `targets`."""
        if examples.task != self.name:
            raise UserError(f"These examples were loaded for {examples.task}, not for {self.name}.")
        collator.check_once(examples)
        if targets:
            self.require_targets(examples)

    def require_targets(self, examples: Examples) -> None:
        if (index := examples.targets_missing_at) is not None:
            names = " and ".join(f"`{column.name}`" for column in self.columns if column.target)
            raise UserError(
                f"{examples.where(index)}: training and evaluation need {names}. Fill in the column, map yours with "
                f"--column, or use `predict`, which needs no targets."
            )


class LabellingTask(Task):
    """A task with one logit for each of `config.id2label`."""

    ranked_as: ClassVar[str] = "label"
    reading = "model.config.id2label[logits.argmax().item()]"

    def probabilities(self, logits: torch.Tensor, config: UniterConfig) -> torch.Tensor:
        return logits.sigmoid() if self.has_sigmoids else logits.softmax(0)

    def named_logits(self, logits: torch.Tensor, config: UniterConfig) -> object:
        return dict(zip(config.labels, logits.tolist(), strict=True))

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        best = best_first(self.probabilities(logits, config), top_k)
        return [{self.ranked_as: config.id2label[place], "score": score} for place, score in best]


def best_first(scores: torch.Tensor, count: int | None) -> list[tuple[int, float]]:
    ordered, places = scores.sort(descending=True, stable=True)
    return list(zip(places[:count].tolist(), ordered[:count].tolist(), strict=True))


def label_fields(names: Sequence[str]) -> Options:
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
