"""Scoring a task's examples during a run, and finding the weights that score best."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from transformers import EvalPrediction, PreTrainedModel, TrainerState, TrainingArguments
from transformers.trainer_utils import IntervalStrategy

from ..data.examples import Examples
from ..data.sampling import Batch, cut_by_tokens, mix
from ..runtime.errors import UserError
from ..tasks.collator import Collator
from ..tasks.registry import get_task
from ..tasks.running import forward, run_batches
from ..tasks.task import Metrics
from .arguments import own_options, rises_with_merit

PADDING = -100  # as Trainer pads rows of unequal length
Preprocess = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
Weights = dict[str, torch.Tensor]
Data = Examples | Dataset
Sets = dict[str | None, Examples]  # by name; one alone has none
# What a run spends on finding its best weights, unless it is told when to evaluate.
EVALUATIONS, MOST_ROWS, MOST_PAIRS = 4, 2000, 20_000


class Validation:
    """One model on one table. Masks and negatives are the same at every call, so figures compare across a run."""

    def __init__(self, model: PreTrainedModel, collator: Collator, examples: Examples, args: TrainingArguments) -> None:
        self.model, self.collator, self.examples = model, collator, examples
        self.task, self.has_targets = get_task(examples.task), examples.targets_missing_at is None
        self.task.check(collator, examples, targets=self.has_targets)
        self.lengths = collator.lengths(examples, np.arange(len(examples)))
        self.tokens = own_options(args).eval_batch_tokens
        if args.per_device_eval_batch_size != TrainingArguments.per_device_eval_batch_size:
            self.tokens = args.per_device_eval_batch_size * int(self.lengths.max())

    def figures(self, loss_only: bool, with_progress: bool) -> Metrics:
        """The task's own, and `loss`, in which each objective counts as it does in training."""
        self.task.require_targets(self.examples)
        measure = self.task.validate if with_progress else self.task.evaluate
        figures = {} if loss_only else measure(self.model, self.collator, self.examples, self.tokens)
        ratios = self.collator.mix(self.examples)
        losses = {name: figures[f"{name}_loss"] for name in ratios if f"{name}_loss" in figures}
        if not losses and self._has_loss(ratios):
            losses = {name: self._loss(name) for name in ratios}
        if not losses:
            return figures
        return {"loss": float(np.average(list(losses.values()), weights=[ratios[name] for name in losses]))} | figures

    def outputs(self, preprocess: Preprocess | None) -> EvalPrediction:
        def work(indices: np.ndarray) -> tuple[torch.Tensor, torch.Tensor | None]:
            logits = forward(self.model, self.collator.inputs(self.examples, indices)).logits.float().cpu()
            labels = self._labels(indices)
            return preprocess(logits, labels) if preprocess else logits, labels

        batches = cut_by_tokens(self.lengths, self.tokens)
        logits, labels = zip(*run_batches(self.model, batches, work), strict=True)
        order = np.argsort(np.concatenate(batches))
        return EvalPrediction(_joined(logits)[order], None if labels[0] is None else _joined(labels)[order])

    def _labels(self, indices: np.ndarray) -> torch.Tensor | None:
        """Tasks that draw negatives or masks have none for a row."""
        is_labelled = self.has_targets and any(column.target for column in self.task.columns)
        return self.collator.labels(self.examples, indices) if is_labelled else None

    def _has_loss(self, ratios: Mapping[str, float]) -> bool:
        """Some tables can be scored but not trained on, such as one of a single photo."""
        try:
            self.collator.check_training(self.examples, ratios)
        except UserError:
            return False
        return True

    def _loss(self, objective: str) -> float:
        def work(indices: np.ndarray) -> tuple[float, int]:
            inputs = self.collator.collate(self.examples, Batch(indices, seeds[indices]), objective)
            torch.manual_seed(int(indices[0]))  # some losses draw the rivals of the right answer
            loss, terms = float(forward(self.model, inputs).loss), self.model.count_loss_terms(inputs)
            return (loss, len(indices)) if terms is None else (loss * terms, terms)

        everything = np.arange(len(self.examples))
        seeds = mix(0, everything)
        lengths = self.collator.training_lengths(self.examples, Batch(everything, seeds), objective)
        with torch.random.fork_rng([self.model.device] if self.model.device.type == "cuda" else []):
            total, terms = np.sum(run_batches(self.model, cut_by_tokens(lengths, self.tokens), work), axis=0)
        return float(total / max(terms, 1))


def _joined(batches: tuple[torch.Tensor, ...]) -> np.ndarray:
    if batches[0].ndim == 1:
        return torch.cat(batches).numpy()
    return pad_sequence([row for batch in batches for row in batch], batch_first=True, padding_value=PADDING).numpy()


def examples_by_name(data: Data | Mapping[str, Data] | Sets | None) -> Sets:
    named = data.items() if isinstance(data, Mapping) else [(None, data)]
    return {name: part for name, part in named if isinstance(part, Examples)}


def whole_tensor(weight: torch.Tensor) -> torch.Tensor:
    """Every process must call it for a sharded weight."""
    return getattr(weight, "full_tensor", weight.detach)().detach()


def trained_weights(model: torch.nn.Module) -> Weights:
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {name: whole_tensor(weight).to("cpu", copy=True).contiguous() for name, weight in trained}


def figure_of(metrics: Mapping[str, float], name: str) -> float:
    if (value := metrics.get(f"eval_{name.removeprefix('eval_')}")) is None:
        raise UserError(f"The validation data gives no {name}, but: {', '.join(metrics)}.")
    return value


def has_stalled(args: TrainingArguments, state: TrainerState, patience: int) -> bool:
    """It counts from the run's log, which a resumed run has too. `EarlyStoppingCallback` would count afresh."""
    name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
    values = np.array(list({entry["step"]: entry[name] for entry in state.log_history if name in entry}.values()))
    merits = values if args.greater_is_better else -values
    return bool(len(merits) and len(merits) - 1 - merits.argmax() >= patience)


def default_metric(collator: Collator, sets: Sets, by_loss: bool = False) -> str:
    """Of the first set: the task's first figure or, with several objectives, their weighted loss."""
    name, first = next(iter(sets.items()))
    by_loss = by_loss or len(collator.mix(first)) > 1
    metric = "loss" if by_loss else get_task(first.task).metric_names(collator, first)[0]
    return f"{name}_{metric}" if name else metric


def watch_for_best(args: TrainingArguments, collator: Collator, sets: Sets) -> Sets:
    """Give `args` the metric and the schedule that they lack. Returns the examples to evaluate during training."""
    watched, first = sets, next(iter(sets.values()))
    if args.eval_strategy == IntervalStrategy.NO:
        args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, 1 / EVALUATIONS
        watched = {name: _sample(examples) for name, examples in sets.items()}
        ranks_pairs = "all_pairs" in get_task(first.task).settings  # its figures score every text with every photo
        args.prediction_loss_only = ranks_pairs and len(first) * len(first.keys) > MOST_PAIRS and len(first.keys) > 1
    if not args.metric_for_best_model:
        args.metric_for_best_model = default_metric(collator, sets, by_loss=args.prediction_loss_only)
    if args.greater_is_better is None:
        args.greater_is_better = rises_with_merit(args.metric_for_best_model)
    return watched


def metric_to_follow(wanted: str, collator: Collator, sets: Sets) -> str:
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
