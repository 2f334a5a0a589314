"""The one training loop, for every task."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from torch.utils.data import DataLoader
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from ..data.examples import Examples
from ..runtime.errors import UserError
from ..runtime.stopping import ignore_stops
from ..tasks.registry import get_collator, get_task
from ..tasks.task import Metrics, Record
from .arguments import UniterTrainingArguments
from .distillation import Teacher
from .run_record import data_name
from .sharding import ShardingTrainer
from .stream import Corpus, TrainingStream

logger = logging.getLogger(__name__)

# The heads own their losses, the tasks their metrics and the stream its batches.
UNUSED_OPTIONS = ("label_smoothing_factor", "compute_loss_func", "compute_metrics", "auto_find_batch_size")


class UniterTrainer(ShardingTrainer):
    """`Trainer` with one sampled objective for each update, mixed corpora, token budgets and the task's own metrics.

    Args:
        train_dataset: The result of `load_examples`, or a list of `Corpus`.
        eval_dataset: The result of `load_examples`, or a dictionary of them.
        data_collator: The task's collator; by default made from `processing_class`.
        teacher: A checkpoint for the same task, or the pair that `load_model` returns, to distil from.
    """

    def __init__(
        self,
        model: Any,
        args: UniterTrainingArguments,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        teacher: Any = None,
        **kwargs: Any,
    ) -> None:
        given = train_dataset if isinstance(train_dataset, list | tuple) else [train_dataset]
        corpora = [part if isinstance(part, Corpus) else Corpus(part) for part in given if part is not None]
        validation = list(eval_dataset.values()) if isinstance(eval_dataset, Mapping) else [eval_dataset]
        tables = [*(corpus.examples for corpus in corpora), *(part for part in validation if part is not None)]
        if not all(isinstance(table, Examples) for table in tables):
            raise UserError("UniterTrainer takes the results of `load_examples` as its datasets.")
        if not isinstance(args, UniterTrainingArguments):
            raise UserError("UniterTrainer takes UniterTrainingArguments.")
        if data_collator is None and processing_class is None:
            raise UserError("Give UniterTrainer the processor as `processing_class`, or a `data_collator`.")
        self.task = get_task(tables[0].task if tables else model.task)
        if self.task.name not in model.tasks:
            raise UserError(f"Examples for {self.task.name} need a {self.task.model_class.__name__}.")
        model.config.task = self.task.name
        collator = data_collator or get_collator(self.task.name, processing_class, model.config)
        processor = processing_class or collator.processor
        if tables and processor.extractor is None and tables[0].regions.extractor is not None:
            processor.extractor = dict(tables[0].regions.extractor)
        super().__init__(model, args, collator, train_dataset, eval_dataset, processor, **kwargs)
        if unused := [name for name in UNUSED_OPTIONS if kwargs.get(name) or getattr(args, name, None)]:
            logger.warning("UniterTrainer does not use %s. Transformers' own Trainer does.", " or ".join(unused))

        for table in tables:
            self.task.check(collator, table, targets=True)
        for corpus in corpora:
            collator.check_training(corpus.examples, collator.mix(corpus.examples, corpus.mix))
            collator.begin_training(self.model, corpus.examples)
        self._check_best_metric(eval_dataset)
        self.teacher = None if teacher is None else Teacher(teacher, self.task, collator, args.device)
        if self.teacher is not None:
            for corpus in corpora:
                self.teacher.check(corpus.examples, collator.mix(corpus.examples, corpus.mix))
        if args.torch_compile:
            self.model.uniter.encoder.compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        self.corpora = corpora
        self.stream = TrainingStream(corpora, collator, args) if corpora else None
        self._losses: dict[str, list[float]] = defaultdict(list)
        if self.stream is not None:
            self._count_epochs_in_updates(self.stream.updates_per_epoch)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """Only the layers are compiled. The whole model would break its graph, and recompile, at every mask."""
        return super()._build_accelerator_args(**kwargs) | {"dynamo_plugin": TorchDynamoPlugin(backend="no")}

    def _check_best_metric(self, eval_dataset: Any) -> None:
        if (wanted := self.args.metric_for_best_model) is None or eval_dataset is None:
            return
        parts = eval_dataset if isinstance(eval_dataset, Mapping) else {None: eval_dataset}
        names = [
            name if prefix is None else f"{prefix}_{name}"
            for prefix, examples in parts.items()
            for name in self.task.metric_names(self.data_collator, examples)
        ]
        if wanted.removeprefix("eval_") not in names:
            raise UserError(f"There is no '{wanted}' to compare. Set metric_for_best_model to: {', '.join(names)}.")

    def _count_epochs_in_updates(self, updates_per_epoch: int) -> None:
        """Trainer sees the run as one long epoch, so whatever was asked in epochs is restated in updates."""
        args = self.args
        if args.max_steps < 0:
            args.max_steps = math.ceil(args.num_train_epochs * updates_per_epoch)
        for kind, strategies in (("eval", IntervalStrategy), ("logging", IntervalStrategy), ("save", SaveStrategy)):
            if getattr(args, f"{kind}_strategy") == strategies.EPOCH:
                setattr(args, f"{kind}_strategy", strategies.STEPS)
                setattr(args, f"{kind}_steps", updates_per_epoch)

    def get_train_dataloader(self) -> DataLoader[Any]:
        if self.stream is None:
            raise UserError("Training needs a `train_dataset`.")
        # Not prepared by accelerate: the stream shards itself. Its own generator leaves dropout's numbers alone.
        return DataLoader(
            self.stream,  # type: ignore[arg-type]
            batch_sampler=self.stream,
            collate_fn=itemgetter(0),
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=self.args.dataloader_pin_memory,
            generator=torch.Generator(),
            worker_init_fn=ignore_stops,
        )

    def get_total_train_batch_size(self, args: UniterTrainingArguments) -> int:
        if args.batch_tokens is None or self.stream is None:
            return args.examples_per_update
        return round(self.stream.num_examples / self.stream.updates_per_epoch)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """Weight each part by its share of the update's loss terms, so that the split does not change the gradient."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        terms = [0 if batch["batch_key"].filler else self.model.count_loss_terms(batch) for batch in batches]
        total = float(self.accelerator.reduce(torch.tensor(sum(filter(None, terms)), device=device), "sum"))
        for batch, count in zip(batches, terms, strict=True):
            # Trainer and DDP average over the parts, which the last factor undoes.
            batch["loss_weight"] = (1 if count is None else count / max(total, 1)) * self.args.parts_per_update
        return batches, None

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        key = inputs.pop("batch_key")
        return super()._prepare_inputs(inputs) | {"batch_key": key}

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any) -> Any:
        assert self.stream is not None
        key, weight = inputs.pop("batch_key"), inputs.pop("loss_weight")
        examples, objective, _ = self.stream.sources[key.source]
        outputs = model(**inputs)
        loss = outputs.loss
        if self.teacher is not None:
            with self.accelerator.autocast():
                soft = self.teacher.loss(
                    outputs.logits, inputs, (examples, key.batch, objective), self.args.teacher_temperature
                )
            loss = loss if soft is None else loss.lerp(soft, self.args.teacher_weight)
        loss = loss * weight
        if not math.isfinite(value := loss.item()):
            raise UserError(
                f"The {objective} loss is {value} at update {self.state.global_step + 1}, in the batch of "
                f"{examples.describe_rows(key.batch.indices)}. Lower the learning rate, or train without fp16."
            )
        self._losses[objective].append(value)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.stream is not None:
            if "loss" in logs:
                logs |= self._objective_losses(sorted({source.objective for source in self.stream.sources}))
            if self.state.epoch is not None:
                self.state.epoch = self.state.global_step / self.stream.updates_per_epoch
        super().log(logs, start_time)

    def _objective_losses(self, objectives: list[str]) -> dict[str, float]:
        losses, self._losses = self._losses, defaultdict(list)
        table = torch.tensor([[sum(losses[name]), len(losses[name])] for name in objectives], device=self.args.device)
        rows = zip(objectives, self.accelerator.reduce(table, "sum").tolist(), strict=True)
        return {f"{name}_loss": total / count for name, (total, count) in rows if count and name != self.task.name}

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.args.head_lr_multiplier != 1:
            encoder = {id(parameter) for parameter in self.model.uniter.parameters()}
            for group in list(optimizer.param_groups):
                head = [parameter for parameter in group["params"] if id(parameter) not in encoder]
                group["params"] = [parameter for parameter in group["params"] if id(parameter) in encoder]
                optimizer.add_param_group(group | {"params": head, "lr": group["lr"] * self.args.head_lr_multiplier})
        return optimizer

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Metrics:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise UserError("Evaluation needs an `eval_dataset`.")
        metrics: Metrics = {}
        by_data, model = {}, self._whole_model()
        for name, examples in dataset.items() if isinstance(dataset, Mapping) else [(None, dataset)]:
            self.task.check(self.data_collator, examples, targets=True)
            with self.accelerator.autocast():
                figures = self.task.evaluate(model, self.data_collator, examples, self.args.eval_batch_tokens)
            prefix = metric_key_prefix if name is None else f"{metric_key_prefix}_{name}"
            by_data[data_name(examples) + (f" ({name})" if name else "")] = figures
            metrics |= {f"{prefix}_{figure}": value for figure, value in figures.items()}
        if eval_dataset is None:
            self._results[self.state.global_step] = by_data
        self.log({name: value for name, value in metrics.items() if not isinstance(value, str)})
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, test_dataset: Examples, *args: Any, **kwargs: Any) -> list[Record]:
        """One record for each example, as `modeling_uniter.predict` gives."""
        self.task.check(self.data_collator, test_dataset, targets=False)
        with self.accelerator.autocast():
            return self.task.predict(self._whole_model(), self.data_collator, test_dataset, self.args.eval_batch_tokens)
