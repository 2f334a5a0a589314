"""A task's examples as `Trainer` reports them: a loss, and each row's logits and label."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction, PreTrainedModel, TrainingArguments

from ..data.examples import Examples
from ..data.sampling import Batch, cut_by_tokens, mix
from ..runtime.errors import UserError
from ..tasks.collator import Collator
from ..tasks.registry import get_task
from ..tasks.running import forward, run_batches
from ..tasks.task import Metrics
from .arguments import own_options

PADDING = -100  # as Trainer pads rows of unequal length
Preprocess = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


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
