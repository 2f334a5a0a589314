"""Ending a run with the weights that validated best, whichever states are saved."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import IntervalStrategy

from ..data.examples import Examples
from ..runtime.errors import UserError
from ..tasks.collator import Collator
from ..tasks.registry import get_task
from .sharding import whole_tensor

BEST = "best.safetensors"
# What a run spends on finding its best weights, unless it is told when to evaluate.
EVALUATIONS, MOST_ROWS, MOST_PAIRS = 4, 2000, 20_000


class BestWeights(TrainerCallback):
    """Holds a copy of the trained weights. Of equally good ones, it takes the latest."""

    def __init__(self, resumed: Path | None) -> None:
        self.resumed = resumed
        self.weights: dict[str, torch.Tensor] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: torch.nn.Module, **_: object
    ) -> None:
        if self.resumed and (self.resumed / BEST).exists():
            self.weights = load_file(self.resumed / BEST)
        elif state.best_global_step == state.global_step:
            self.weights = trained_weights(model)
        else:
            state.best_metric = state.best_global_step = None

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: torch.nn.Module,
        metrics: Mapping[str, float],
        **_: object,
    ) -> None:
        value, sign = figure_of(metrics, args.metric_for_best_model), 1 if args.greater_is_better else -1
        if sign * value >= (-np.inf if state.best_metric is None else sign * state.best_metric):
            state.best_global_step = state.global_step  # Trainer records the figure
            self.weights = trained_weights(model)

    def save(self, folder: Path, state: TrainerState) -> None:
        if self.weights and state.best_global_step != state.global_step:
            save_file(self.weights, folder / BEST)


def trained_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {name: whole_tensor(weight).to("cpu", copy=True).contiguous() for name, weight in trained}


def figure_of(metrics: Mapping[str, float], name: str) -> float:
    if (value := metrics.get(f"eval_{name.removeprefix('eval_')}")) is None:
        raise UserError(f"The validation data gives no {name}, but: {', '.join(metrics)}.")
    return value


def rises_with_merit(metric: str) -> bool:
    return not metric.endswith(("loss", "mse", "mae"))


def default_metric(collator: Collator, sets: Mapping[str | None, Examples]) -> str:
    """Of the first set: the task's first figure or, with several objectives, their weighted loss."""
    name, first = next(iter(sets.items()))
    metric = "loss" if len(collator.mix(first)) > 1 else get_task(first.task).metric_names(collator, first)[0]
    return f"{name}_{metric}" if name else metric


class EarlyStopping(TrainerCallback):
    """It counts from the run's log, which a resumed run has too. Transformers' own would start its count again."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        values = np.array(list({entry["step"]: entry[name] for entry in state.log_history if name in entry}.values()))
        if len(values) and len(values) - 1 - (values if args.greater_is_better else -values).argmax() >= self.patience:
            control.should_training_stop = True


def watch_for_best(args: TrainingArguments, collator: Collator, sets: Mapping[str, Examples]) -> dict[str, Examples]:
    """Give `args` the metric and the schedule that they lack. Returns the examples to evaluate during training."""
    (name, first), *others = sets.items()
    metric = default_metric(collator, {name if others else None: first})
    if args.eval_strategy == IntervalStrategy.NO:
        args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, 1 / EVALUATIONS
        sets = {name: _sample(examples) for name, examples in sets.items()}
        ranks_pairs = "all_pairs" in get_task(first.task).settings  # its figures score every text with every photo
        if ranks_pairs and len(first) * len(first.keys) > MOST_PAIRS and len(first.keys) > 1:
            metric, args.prediction_loss_only = f"{name}_loss" if others else "loss", True
    args.metric_for_best_model = args.metric_for_best_model or metric
    if args.greater_is_better is None:
        args.greater_is_better = rises_with_merit(args.metric_for_best_model)
    return dict(sets)


def metric_to_follow(wanted: str, collator: Collator, sets: Mapping[str | None, Examples]) -> str:
    """The figure that the task means by `wanted`, which begins with its set's name where there are several."""
    name = wanted.removeprefix("eval_")
    for key in sorted(sets, key=str, reverse=True):  # `coco_val` before `coco`
        prefix, examples = f"{key}_" if key else "", sets[key]
        if name == f"{prefix}loss":
            return wanted
        if name.startswith(prefix):
            return prefix + get_task(examples.task).metric_to_follow(name.removeprefix(prefix), collator, examples)
    raise UserError(f"metric_for_best_model must begin with a validation set's name: {', '.join(map(str, sets))}.")


def _sample(examples: Examples) -> Examples:
    if len(examples) <= MOST_ROWS:
        return examples
    return examples.select(np.sort(np.random.default_rng(0).permutation(len(examples))[:MOST_ROWS]))
