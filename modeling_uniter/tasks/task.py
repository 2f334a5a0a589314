"""What a registry entry must say about its task."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ..data.columns import EXTRA_IMAGE, ID, IMAGE, INPUT_IDS, TEXT, TOKENIZER, Column
from ..data.examples import Examples
from ..data.sampler import cut_by_tokens
from ..model.configuration_uniter import UniterConfig
from ..runtime.errors import UserError
from .collator import Collator
from .prediction_files import write_records
from .running import forward, run_batches
from .settings import Settings
from .soft_losses import softmax_divergence

Record = dict[str, Any]
Metrics = dict[str, Any]

EVALUATION_TOKENS = 4096
SHARED_COLUMNS = (ID, EXTRA_IMAGE, INPUT_IDS, TOKENIZER)
PAIR_COLUMNS = (IMAGE, TEXT, *SHARED_COLUMNS)


class Task:
    name: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]
    model_class: ClassVar[Any]
    collator_class: ClassVar[type[Collator]]
    metric_class: ClassVar[str]  # its name in `metrics`, which is imported only when needed
    settings: ClassVar[tuple[str, ...]] = ()  # the entries of `SETTINGS` that apply, beyond the common ones
    also_runs: ClassVar[tuple[str, ...]] = ()  # tasks whose checkpoints can do this one without training
    labels_are_closed: ClassVar[bool] = False  # every label must be known, so those set aside count too
    names_its_logits: ClassVar[bool] = False  # by `config.id2label`, which comes from the data
    added_tokens: ClassVar[tuple[str, ...]] = ()
    submission_suffix: ClassVar[str] = ".json"  # the kind of file that `write` makes
    hub_task: ClassVar[str | None] = None  # its name on the Hub, where `pipeline()` knows it by that name too
    matches: ClassVar[bool] = False  # it scores how well a text fits a photo, so it can search and classify zero-shot
    input_targets: ClassVar[tuple[str, ...]] = ()  # targets that are part of the model's input

    # For model cards: what the model does, the processor's text arguments, and an expression that reads `logits`.
    purpose: ClassVar[str]
    sample_text: ClassVar[str] = 'text="a red bus"'
    reading: ClassVar[str] = "model.config.id2label[logits.argmax().item()]"

    def prepare(self, examples: Examples) -> Examples:
        """Checks and conversions that need a whole row."""
        return examples

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> dict[str, Any]:
        """Config fields that follow from the training data. `previous` is the config of a start on the same task."""
        return {}

    def anchor(self, model: Any, collator: Any, examples: Examples, new_weights: Sequence[str]) -> None:
        """Fit newly initialised weights to the data: the `anchored_start` setting."""

    def fit_first(self, model: Any, collator: Any, examples: Examples, settings: Settings) -> None:
        """Fit the parts of the head that training leaves alone."""

    def soft_loss(
        self, student: torch.Tensor, teacher: torch.Tensor, temperature: float, objective: str, config: UniterConfig
    ) -> torch.Tensor:
        """The loss against a teacher's logits, on the scale of the head's own loss."""
        return softmax_divergence(student, teacher, temperature)

    def metric_names(self, collator: Any, examples: Examples) -> list[str]:
        """What `evaluate` reports that can pick the best checkpoint."""
        return ["accuracy"]

    def headline(self, metrics: Metrics) -> dict[str, float]:
        """The figures that the paper tabulates for this task."""
        return {self.name: metrics["accuracy"]}

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        """One example's prediction."""
        raise NotImplementedError

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        """One example's result in a pipeline, best first."""
        scores = self.probabilities(logits, config)
        return [{"label": config.id2label[place], "score": score} for place, score in best_first(scores, top_k)]

    def probabilities(self, logits: torch.Tensor, config: UniterConfig) -> torch.Tensor:
        return logits.softmax(0)

    def score(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Metrics:
        raise NotImplementedError

    def write(self, predictions: list[Record], examples: Examples, path: Path) -> None:
        """The task's submission format, where it has one."""
        write_records(predictions, path)

    def metric(self) -> Any:
        return getattr(importlib.import_module(".metrics", __package__), self.metric_class)(keep_in_memory=True)

    def predict(self, model: Any, collator: Collator, examples: Examples, tokens: int) -> list[Record]:
        def work(indices: np.ndarray) -> list[tuple[int, Record]]:
            logits = forward(model, collator.inputs(examples, indices)).logits.float().cpu()
            rows = zip(indices.tolist(), examples.rows(indices), logits, strict=True)
            return [(i, {"id": row["id"]} | self.decode(scores, examples, i, model.config)) for i, row, scores in rows]

        batches = cut_by_tokens(collator.lengths(examples, np.arange(len(examples))), tokens)
        records = dict(pair for result in run_batches(model, batches, work) for pair in result)
        return [records[index] for index in range(len(examples))]

    def evaluate(self, model: Any, collator: Any, examples: Examples, tokens: int) -> Metrics:
        return self.score(self.predict(model, collator, examples, tokens), examples, model.config)

    def check(self, collator: Collator, examples: Examples, targets: bool) -> None:
        if examples.task != self.name:
            raise UserError(f"These examples were loaded for {examples.task}, not for {self.name}.")
        collator.check_once(examples)
        if targets:
            self.require_targets(examples)
            collator.check_targets(examples)

    def require_targets(self, examples: Examples) -> None:
        if (index := examples.targets_missing_at) is not None:
            names = " and ".join(f"`{column.name}`" for column in self.columns if column.target)
            raise UserError(
                f"{examples.where(index)}: training and evaluation need {names}. Fill in the column, map yours with "
                f"--column, or use `predict`, which needs no targets."
            )


def best_first(scores: torch.Tensor, count: int | None) -> list[tuple[int, float]]:
    ordered, places = scores.sort(descending=True, stable=True)
    return list(zip(places[:count].tolist(), ordered[:count].tolist(), strict=True))


def label_names(config: UniterConfig) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def label_fields(names: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
