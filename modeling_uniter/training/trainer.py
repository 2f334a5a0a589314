"""The one training loop, for every task, and the teacher that it may distil from."""

import copy
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import TorchDynamoPlugin
from huggingface_hub import CommitInfo
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PredictionOutput, TrainOutput, denumpify_detensorize
from transformers.utils import ModelOutput

from ..checkpoints.cards import write_card
from ..checkpoints.hub_files import CONFIG, PROCESSOR
from ..checkpoints.loading import load_model
from ..checkpoints.publishing import Repository
from ..data.examples import Examples
from ..data.splits import require_apart
from ..data.tables import label_indices, plain_label
from ..processing.processing_uniter import UniterDataCollator, UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import DRAFT, OwnedFolder, PathLike, digest, writing
from ..runtime.processes import gather, on_every_process
from ..tasks.collator import Collator
from ..tasks.registry import get_collator, get_task
from ..tasks.retrieval import JOINT
from ..tasks.running import Inputs, forward
from ..tasks.task import Metrics, Task
from .arguments import fit_to_dataset, fit_to_examples, own_options, parts_per_update, rises_with_merit, use_one_gpu
from .reporting import Uploads, data_name, describe_run, repository_of
from .run_folder import (
    TRAINER_STATE,
    Progress,
    checkpoint_folder,
    excuse_tied_weights,
    install_model,
    install_state,
    latest_state,
    read_record,
    require_free_states,
    require_whole,
    rotate_states,
    saving_before_a_stop,
    shared_draft,
)
from .starting import require_not_fitted, search_by_encoder
from .stream import Corpus, Drawn, TrainingStream
from .validation import (
    Data,
    Sets,
    Validation,
    Weights,
    default_metric,
    examples_by_name,
    figure_of,
    has_stalled,
    metric_to_follow,
    trained_weights,
    whole_tensor,
)

logger = logging.getLogger(__name__)

BEST = "best.safetensors"  # in a state whose own weights are not the best so far
INPUT_FIELDS = ("vocab_size", "max_position_embeddings", "region_feature_size", "num_region_classes")
TeacherSource = PathLike | tuple[PreTrainedModel, UniterProcessor]


class Scores(NamedTuple):
    metrics: dict[str, float]  # as `evaluate` returns them
    results: dict[str, Metrics]  # by data set, for the card


class UniterTrainer(Trainer):
    """`Trainer` with one sampled objective for each update, mixed corpora, token budgets and the task's own metrics.

    It never replaces a file that it did not write. A stop saves the update in progress, and a run resumes exactly.

    Args:
        args: `TrainingArguments`, or `UniterTrainingArguments` for more options.
        train_dataset: The result of `load_examples`, a list of `Corpus`, or a `Dataset` of the processor's rows.
        eval_dataset: The result of `load_examples` or a `Dataset`, or a dictionary of them.
        data_collator: By default the task's or, for a `Dataset`, a `UniterDataCollator`.
        others: `Trainer`'s other arguments, such as `model_init` and `compute_metrics`.
        teacher: A checkpoint for the same task, or the pair that `load_model` returns, to distil from.
        keep_best: End with the weights of the best `metric_for_best_model`, whichever states are saved. Unless
            it is False, a run that validates worse than its start ends with the start's weights.
        allow_overlap: Take results of `load_examples` for validation whose photos are trained on too.
    """

    model: PreTrainedModel
    is_fsdp_enabled: bool
    stream: TrainingStream | None = None
    repository: Repository | None = None
    is_in_train = False
    # `uniter train` sets these.
    settings: Mapping[str, object] = {}  # the task's, for the card, where no config or collator keeps them
    run_id: str | None = None  # marks the states that the same command may go on from
    inputs: Sequence[PathLike] = ()  # models whose files are never replaced
    watched: Sets | None = None  # samples of `eval_dataset`, which stand for it during training
    given_start: Callable[[], PreTrainedModel] | None = None  # the checkpoint, where fitting changed it
    when_trained: Callable[[], None] | None = None  # no signal comes between training and this

    def __init__(
        self,
        model: PreTrainedModel | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable | None = None,
        train_dataset: Data | Sequence[Examples | Corpus] | None = None,
        eval_dataset: Data | Mapping[str, Data] | Sets | None = None,
        processing_class: UniterProcessor | None = None,
        *others: object,
        teacher: TeacherSource | None = None,
        keep_best: bool | None = None,
        allow_overlap: bool = False,
        **kwargs: object,
    ) -> None:
        args = args or TrainingArguments("tmp_trainer")
        parts = train_dataset if isinstance(train_dataset, list | tuple) else [train_dataset]
        ours = (part for part in parts if isinstance(part, Examples | Corpus))
        self.corpora = [part if isinstance(part, Corpus) else Corpus(part) for part in ours]
        validated = examples_by_name(eval_dataset)
        tables = [*(corpus.examples for corpus in self.corpora), *validated.values()]
        if self.corpora and validated and not allow_overlap:
            require_apart([corpus.examples for corpus in self.corpora], list(validated.values()))
        processor = processing_class or getattr(data_collator, "processor", None)
        if processor is None and (tables or data_collator is None):
            raise UserError("Give UniterTrainer the processor as `processing_class`.")
        if (keep_best or own_options(args).early_stopping_patience) and args.metric_for_best_model is None:
            raise UserError("keep_best, and early stopping, need a metric_for_best_model.")
        use_one_gpu(args)
        (fit_to_examples if tables else fit_to_dataset)(args)
        if isinstance(data_collator, Collator):
            args.remove_unused_columns = False  # it reads the table's columns
        elif tables and data_collator is not None:
            raise UserError("The results of `load_examples` need their task's collator. Leave out `data_collator`.")
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, processor, *others, **kwargs)

        name = tables[0].task if tables else self.model.task
        self.task = get_task(name) if name else None
        if tables:
            self.processing_class.extractor = self.processing_class.extractor or tables[0].regions.extractor
            self.data_collator = self._collator_for(name)
        elif data_collator is None:
            self.data_collator = UniterDataCollator(self.processing_class)  # type: ignore[assignment]
        for table in tables:
            get_task(name).check(self.data_collator, table, targets=True)
        if validated and args.metric_for_best_model and not self.compute_metrics:
            args.metric_for_best_model = metric_to_follow(args.metric_for_best_model, self.data_collator, validated)

        self.keep_best, self.allow_overlap = keep_best, allow_overlap
        self.teacher = Teacher(teacher, get_task(name), self._collator_for(name), args.device) if teacher else None
        self.progress, self.uploads = Progress(), Uploads()
        self.final_scores: Scores | None = None  # of the weights that training ended with, if it compared them
        self._batches: Iterator[Inputs] | None = None
        self._state_draft: Path | None = None
        self.callback_handler.callbacks.insert(0, _Events(self))  # before the user's
        self._mount(self.model)
        self._start_workers_safely()

    @property
    def held_out(self) -> Sets:
        """The results of `load_examples` that it validates on."""
        return self.watched if self.watched and self.is_in_train else examples_by_name(self.eval_dataset)

    def _collator_for(self, task: str) -> Collator:
        """The one that was given, for the trainer's own task."""
        entry = get_task(task)
        if task not in self.model.tasks:
            raise UserError(f"Examples for {task} need a {entry.model_class.__name__}.")
        if isinstance(self.data_collator, Collator) and entry is self.task:
            return self.data_collator
        return get_collator(task, self.processing_class, self.model.config)

    def _mount(self, model: PreTrainedModel) -> None:
        """Derive from a starting model what its training needs, before any saved state replaces its weights."""
        args, collator = self.args, self.data_collator
        if self.train_dataset is not None and not self.allow_overlap:
            require_not_fitted(model, self.held_out.values())
        if self.task is not None:
            model.config.task = self.task.name
        model.config.idle_gradients = not args.ddp_find_unused_parameters
        if args.label_smoothing_factor and (self.compute_loss_func or not model.smooths_labels):
            raise UserError("This loss has no labels to smooth. Leave out label_smoothing_factor.")
        self.label_smoother = None  # each head smooths its own kind of loss
        model.register_load_state_dict_post_hook(excuse_tied_weights)
        if args.torch_compile:
            model.uniter.encoder.compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        mixes = [collator.mix(corpus.examples, corpus.mix) for corpus in self.corpora]
        for corpus, mix in zip(self.corpora, mixes, strict=True):
            collator.check_training(corpus.examples, mix)
            for name in (name for objective in collator.objectives_of(mix) for name in objective.thaws):
                for weight in _weights_called(model, name):
                    weight.requires_grad_(True)
        for name in own_options(args).freeze or ():
            for weight in _weights_called(model, name):
                weight.requires_grad_(False)
        if any(objective.trains_vectors for mix in mixes for objective in collator.objectives_of(mix)):
            search_by_encoder(model.config)
        for corpus, mix in zip(self.corpora, mixes, strict=True):
            collator.begin_training(model, corpus.examples)
            if self.teacher is not None:
                self.teacher.check(corpus.examples, mix)
        if self.corpora:
            self.stream = TrainingStream(self.corpora, collator, args)
        if self.is_fsdp_enabled:
            self._skeleton = _skeleton_of(model, self.accelerator.state.fsdp_plugin)

    def call_model_init(self, trial: object = None) -> PreTrainedModel:
        model = super().call_model_init(trial)
        if self.is_in_train:
            self._mount(model.to(self.args.device))
            self._remember_start(model)
        return model

    def create_accelerator_and_postprocess(self) -> None:
        """Only the layers are compiled. The whole model would break its graph, and recompile, at every mask."""
        super().create_accelerator_and_postprocess()
        self.accelerator.state.dynamo_plugin = TorchDynamoPlugin(backend="no")

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        is_new, multiplier = self.optimizer is None, own_options(self.args).head_lr_multiplier
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and multiplier != 1:
            encoder = {id(parameter) for parameter in self.model.uniter.parameters()}
            for group in list(optimizer.param_groups):
                head = [parameter for parameter in group["params"] if id(parameter) not in encoder]
                group["params"] = [parameter for parameter in group["params"] if id(parameter) in encoder]
                optimizer.add_param_group(group | {"params": head, "lr": group["lr"] * multiplier})
        return optimizer

    # Training

    def train(
        self,
        resume_from_checkpoint: PathLike | bool | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """As Trainer's. Ctrl-C and SIGTERM take effect once the update in progress is made and saved."""
        state = resume_from_checkpoint or None
        if state is True and (state := latest_state(Path(self.args.output_dir))) is None:
            raise UserError(f"{self.args.output_dir} has no checkpoint to resume from.")
        self._resumed, self._trial = None if state is None else Path(state), trial
        self.require_resumable(self._resumed)
        self.progress, self.final_scores = Progress(), None
        self._best: Weights = {}
        self._starts: dict[int, Weights] = {}  # by their updates
        if self.model_init is None:
            self._remember_start(self.model)
        with saving_before_a_stop(self):
            try:
                output = super().train(state and str(state), trial, ignore_keys_for_eval)
            finally:  # loader workers ignore the signals, so nothing else would end them
                getattr(self._batches, "_shutdown_workers", lambda: None)()
            self._take_best_weights()
            if self.when_trained:
                self.when_trained()
        self.uploads.wait()
        loss = self.progress.mean_loss()
        return TrainOutput(output.global_step, loss, output.metrics | {"train_loss": loss})

    def require_resumable(self, state: Path | None) -> None:
        if state is None:
            return
        require_whole(state)
        record = read_record(state)
        # In format 1, a run with a shortlist left some photos out of its digest.
        is_partial = record.get("format_version") == 1 and "score_weights" in self.model.config.entries
        if not is_partial and record.get("data", self._data_digest()) != self._data_digest():
            raise UserError(
                f"{state} was trained on other data, so it cannot be resumed. Give the same tables and regions, "
                f"or start a new run from its weights with --model {state}."
            )

    def _data_digest(self) -> str:
        return digest([corpus.examples.digest() for corpus in self.corpora])

    def begin_updates(self) -> None:
        """Trainer has now loaded any state, and knows the run's length."""
        args, state, folder = self.args, self.state, self._states_folder()
        steps = range(state.global_step + 1, state.max_steps + 1)
        on_every_process(lambda: require_free_states(folder, steps) if args.should_save else None)
        if self._resumed:
            self._take_up(self._resumed)
        if args.label_smoothing_factor:
            self.model.config.label_smoothing = args.label_smoothing_factor
        if self.stream is not None:  # without cursors, Trainer passes over the earlier batches one by one
            can_leap = self.progress.cursors and not args.ignore_data_skip
            self.stream.start = (state.global_step, self.progress.cursors) if can_leap else (0, {})

    def _take_up(self, resumed: Path) -> None:
        """What Trainer does not restore."""
        args, state = self.args, self.state
        logger.info("Resuming from %s.", resumed)
        self.progress = Progress.read(resumed)
        state.compute_steps(args, state.max_steps)  # it has the intervals of its own time
        best = self._states_folder().path / f"checkpoint-{state.best_global_step}"
        if args.load_best_model_at_end and not state.best_model_checkpoint and best.is_dir():  # the folder has moved
            state.best_model_checkpoint = str(best)
        if read_record(resumed).get("run") != self.run_id:  # another run's state is a start too
            self._remember_start(self.model, state.global_step)
        if self.keep_best and state.best_global_step == state.global_step:
            self._best = trained_weights(self.model)
        elif self.keep_best and (resumed / BEST).exists():
            self._best = load_file(resumed / BEST)
        elif self.keep_best:
            state.best_metric = state.best_global_step = None

    def _start_workers_safely(self) -> None:
        """A forked worker cannot use a GPU that this process has started, and some collators run an extractor."""
        args, collator = self.args, self.data_collator
        runs_extractor = isinstance(collator, Collator) and (collator.processor.aligned or self.stream is None)
        has_gpu = args.device.type != "cpu" or torch.cuda.is_initialized()
        is_forked = args.dataloader_num_workers and args.dataloader_multiprocessing_context in (None, "fork")
        if runs_extractor and has_gpu and is_forked:
            args.dataloader_multiprocessing_context = "spawn"

    def get_train_dataloader(self) -> DataLoader:
        self._start_workers_safely()
        return super().get_train_dataloader() if self.stream is None else self.stream.loader()

    def set_initial_training_values(self, args: TrainingArguments, *others: object) -> tuple[int, ...]:
        """Trainer sees the stream as one long epoch."""
        if self.stream is not None:
            args = copy.copy(args)
            args.max_steps = self.stream.num_updates
        return super().set_initial_training_values(args, *others)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) if self.stream is None else self.stream.examples_per_update

    def get_batch_samples(
        self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], torch.Tensor | None]:
        """Weight each part by its share of the update's loss terms, so that the split does not change the gradient."""
        self._batches = epoch_iterator
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.progress.updates += bool(batches)
        if self.stream is None:
            return batches, items
        keys = [batch["batch_key"] for batch in batches]
        terms = [0 if batch["batch_key"].filler else self.model.count_loss_terms(batch) for batch in batches]
        total = float(self.accelerator.reduce(torch.tensor(sum(filter(None, terms)), device=device), "sum"))
        for batch, key, count in zip(batches, keys, terms, strict=True):
            # Trainer and DDP average over the parts, which the last factor undoes. A user's loss scales itself.
            share = (1 if count is None else count / max(total, 1)) * parts_per_update(self.args)
            batch["loss_weight"] = float(not key.filler) if self.compute_loss_func else share
            self.progress.cursors = key.cursors
        return batches, items

    def training_step(self, *args: object, **kwargs: object) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self.progress.loss_sum += loss.item()
        return loss

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, ModelOutput]:
        key, weight, own = inputs.pop("batch_key", None), inputs.pop("loss_weight", 1), own_options(self.args)
        drawn = self.stream.drawn(key) if self.stream is not None and key else None
        loss, outputs = super().compute_loss(model, dict(inputs), True, num_items_in_batch)
        if self.teacher is not None and model.training:
            with self.accelerator.autocast():
                soft = self.teacher.loss(outputs.logits, inputs, drawn, own.teacher_temperature)
            loss = loss if soft is None else loss.lerp(soft, own.teacher_weight)
        loss = loss * weight
        if drawn is not None:
            examples, batch, objective = drawn
            if not math.isfinite(value := loss.item()):
                raise UserError(
                    f"The {objective} loss is {value} at update {self.state.global_step + 1}, in the batch of "
                    f"{examples.describe_rows(batch.indices)}. Lower the learning rate, or train without fp16."
                )
            if objective != examples.task:  # one of several, which has a curve of its own
                self.progress.unlogged[objective].append(value)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.stream is not None and "loss" in logs:
            logs |= self.progress.take_losses()
        super().log(logs, start_time)

    # Evaluating

    def whole_model(self) -> PreTrainedModel:
        return _unsharded(self.model, self._skeleton, self.args.device) if self.is_fsdp_enabled else self.model

    def stop_sharding(self) -> None:
        """After training: from here on, every process holds the whole model."""
        if self.is_fsdp_enabled:
            self.model = self.model_wrapped = self.whole_model()
            self.is_fsdp_enabled = False

    def evaluate(
        self,
        eval_dataset: Data | Mapping[str, Data] | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """On the results of `load_examples`, it gives the task's metrics beside the loss and `compute_metrics`' own."""
        given = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if sets := self.held_out if given is None else examples_by_name(given):
            metrics, results = self._scores(self.whole_model(), sets, metric_key_prefix)
            self.log(dict(metrics))
            self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        else:
            metrics, results = _dataset_scores(super().evaluate(eval_dataset, ignore_keys, metric_key_prefix))
        if eval_dataset is None:
            self.progress.results[self.state.global_step] = results
            if self.is_in_train and metric_key_prefix == "eval":
                self._watch(metrics)
        return metrics

    def predict(
        self, test_dataset: Data, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """As Trainer's: each row's logits and, where the rows have targets, their labels and the metrics."""
        if not isinstance(test_dataset, Examples):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)
        validation = Validation(self.whole_model(), self._collator_for(test_dataset.task), test_dataset, self.args)
        with self.accelerator.autocast():
            logits, labels = validation.outputs(self.preprocess_logits_for_metrics)
        metrics = _numbers(self._figures(validation), metric_key_prefix) if validation.has_targets else {}
        self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput(logits, labels, metrics)

    def score_at_the_end(self) -> Scores:
        """The figures that a finished run reports, of all its validation rows."""
        scores = self.final_scores or self._final_scores(self.whole_model())
        self.progress.results[self.state.global_step] = scores.results
        self.log(dict(scores.metrics))
        return scores

    def _final_scores(self, model: PreTrainedModel) -> Scores:
        if self.held_out:
            return self._scores(model, self.held_out, "eval", is_final=True)
        data, metrics = self.eval_dataset, dict[str, float]()
        for name, part in data.items() if isinstance(data, Mapping) else [(None, data)]:
            metrics |= super().predict(part, metric_key_prefix=f"eval_{name}" if name else "eval").metrics
        return _dataset_scores(metrics)

    def _scores(self, model: PreTrainedModel, sets: Sets, prefix: str, is_final: bool = False) -> Scores:
        scores = Scores({}, {})
        for name, examples in sets.items():
            collator = self._collator_for(examples.task)
            collator = collator if collator.config is model.config else replace(collator, config=model.config)
            figures = self._figures(Validation(model, collator, examples, self.args), is_final)
            scores.results[data_name(examples) + (f" ({name})" if name else "")] = figures
            scores.metrics.update(_numbers(figures, f"{prefix}_{name}" if name else prefix))
        return scores

    def _figures(self, validation: Validation, is_final: bool = False) -> Metrics:
        """The final ones are never the loss alone, and lack those that only serve to watch training."""
        loss_only = self.args.prediction_loss_only and not is_final
        with self.accelerator.autocast():
            figures = validation.figures(loss_only, with_progress=not is_final)
            if self.compute_metrics and not loss_only and (self.args.metric_for_best_model or not is_final):
                own = self.compute_metrics(validation.outputs(self.preprocess_logits_for_metrics))
                figures |= {name.removeprefix("eval_"): value for name, value in denumpify_detensorize(own).items()}
        return figures

    # The best weights. They are held in memory, since Trainer's own need a saved state at every gain.

    def _remember_start(self, model: PreTrainedModel, step: int = 0) -> None:
        """The run must not end below these weights. Those of step 0 are taken before a state is loaded."""
        wants_best = self.eval_dataset is not None and (self.keep_best or self.args.load_best_model_at_end)
        if self.keep_best is not False and (wants_best or self.held_out):
            self._starts[step] = trained_weights(model)

    def _watch(self, metrics: Mapping[str, float]) -> None:
        """Keep the best weights, of equals the latest, and stop a run that no longer gains."""
        args, state, patience = self.args, self.state, own_options(self.args).early_stopping_patience
        if self.keep_best:
            value, sign = figure_of(metrics, args.metric_for_best_model), 1 if args.greater_is_better else -1
            if sign * value >= (-math.inf if state.best_metric is None else sign * state.best_metric):
                self._best, state.best_global_step = trained_weights(self.model), state.global_step
        if patience and has_stalled(args, state, patience):
            self.control.should_training_stop = True

    def _take_best_weights(self) -> None:
        args, state = self.args, self.state
        step = ((self.keep_best or args.load_best_model_at_end) and state.best_global_step) or state.global_step
        self.progress.results[state.global_step] = self.progress.results.get(step, {})
        if args.load_best_model_at_end and args.save_total_limit == 1 and args.should_save:
            rotate_states(self._states_folder(), 1, step, step)
        if self._best or self._starts:
            self.stop_sharding()
            self.model.load_state_dict(self._best, strict=False)
        if self._starts:
            self._end_no_worse_than_the_start()

    def _end_no_worse_than_the_start(self) -> None:
        """Each is scored as it would be saved, on all the rows: the best state may have been chosen on a sample."""
        args, state, model = self.args, self.state, self.model
        metric, rises = args.metric_for_best_model, args.greater_is_better
        if metric is None or (args.prediction_loss_only and self.watched):  # the loss only stood in for it
            metric = default_metric(self.data_collator, self.held_out)
            rises = rises_with_merit(metric)
        metric = metric.replace(JOINT, "") if self.task and self.task.matches else metric

        def beats(scores: Scores, other: Scores) -> bool:
            ours, theirs = (figure_of(one.metrics, metric) * (1 if rises else -1) for one in (scores, other))
            # Where no metric was named, the loss must agree: a few updates often cost a row and lower the loss.
            losses = [name for name in scores.metrics if name.endswith("loss") and not args.metric_for_best_model]
            is_clear = not losses or scores.metrics[losses[0]] < other.metrics[losses[0]]
            return is_clear and (ours > theirs or (math.isnan(theirs) and not math.isnan(ours)))

        trained = best = self._final_scores(model)
        kept = trained_weights(model)
        while self._starts:
            step, weights = self._starts.popitem()
            model.load_state_dict(weights, strict=False)
            if beats(scores := self._final_scores(model), best):
                best, kept, state.best_global_step = scores, weights, step
        model.load_state_dict(kept, strict=False)
        if self.given_start and beats(scores := self._final_scores(given := self.given_start()), best):
            best, state.best_global_step = scores, 0
            self.model = self.model_wrapped = given
        self.final_scores, self.progress.results[state.global_step] = best, best.results
        if best is not trained:
            state.best_metric, state.best_model_checkpoint = figure_of(best.metrics, metric), None
            logger.warning(
                "Training made the validation %s worse: %.4g, from %.4g at the start. So the run ends with the weights "
                "that it began with. Check the labels, lower the learning rate, or give more rows.",
                *(metric.removeprefix("eval_"), figure_of(trained.metrics, metric), state.best_metric),
            )

    # Saving

    def _states_folder(self) -> OwnedFolder:
        """The output folder or, in a search, the trial's."""
        return self._owned(super()._get_output_dir(self._trial))

    def _owned(self, path: PathLike) -> OwnedFolder:
        is_adapter = hasattr(self.model, "active_peft_config")
        bases = (self.model.start_sources or [self.model.name_or_path]) if is_adapter else []
        return checkpoint_folder(path, [*self.inputs, *bases, *(self.teacher.sources if self.teacher else [])])

    def _get_output_dir(self, trial: object) -> str:
        """Trainer writes and deletes `checkpoint-*` by pattern, so all that it ever sees is a draft."""
        return str(self._state_draft or Path(super()._get_output_dir(trial), DRAFT))

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        args, state, folder = self.args, self.state, self._states_folder()
        name, record = f"checkpoint-{state.global_step}", self.progress.record()

        def install() -> None:
            state.save_to_json(draft / name / TRAINER_STATE)
            if self._best and state.best_global_step != state.global_step:
                save_file(self._best, draft / name / BEST)
            install_state(folder, draft / name, {"run": self.run_id, "data": self._data_digest()} | record)
            best_step = None if self.keep_best else state.best_global_step
            rotate_states(folder, args.save_total_limit, state.global_step, best_step)

        if self.is_fsdp_enabled:
            _fill_unused_moments(self.optimizer)
        with shared_draft(folder, args.should_save) as draft:
            self._state_draft = draft
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._state_draft = None
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = None if self.keep_best else str(folder.path / name)
            gather(None)  # every process has now written its part
            on_every_process(install if args.should_save else lambda: None)
        if args.push_to_hub and self.repository is not None:
            self.uploads.offer_state(folder.path / name, self.repository, args)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Not yet: it is still a draft."""

    def save_model(self, output_dir: PathLike | None = None, _internal_call: bool = False) -> None:
        path = Path(output_dir or self.args.output_dir)
        _require_finite(self.model, self.is_fsdp_enabled, self.state.global_step)
        if self._state_draft or not self.args.should_save:
            super().save_model(str(path), _internal_call=True)
            self._describe(path, path, path.parent.parent / path.name)
        else:
            with writing(path), (folder := self._owned(path)).draft() as draft:
                super().save_model(str(draft), _internal_call=True)
                self._describe(draft, draft, path)
                install_model(folder, draft, same_run=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def save_state(self) -> None:
        if self.args.should_save:
            with self._owned(self.args.output_dir).file(TRAINER_STATE) as path:
                self.state.save_to_json(path)

    # Describing and publishing

    def _describe(self, saved: Path, draft: Path, destination: Path, **metadata: str | list[str] | None) -> None:
        if self.args.should_save and (saved / CONFIG).exists() and (saved / PROCESSOR).exists():
            origin = describe_run(self)
            origin.log = () if self._state_draft else self.state.log_history
            write_card(saved, origin, os.path.abspath(destination), draft, **metadata)

    def create_model_card(
        self,
        language: str | None = None,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        dataset_tags: str | list[str] | None = None,
        **_: object,
    ) -> None:
        """Write the card and the curves of the model in the output folder, which is saved first if it is not there."""
        path = Path(self.args.output_dir)
        if not (path / CONFIG).exists():
            self.save_model(_internal_call=True)
        if self.args.should_save:
            tags, datasets = ([value] if isinstance(value, str) else value for value in (tags, dataset_tags))
            given = {"language": language, "license": license, "model_name": model_name, "base_model": finetuned_from}
            with (folder := self._owned(path)).draft() as draft:
                self._describe(path, draft, path, **given, tags=tags, datasets=datasets)
                folder.install(draft)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self.repository = repository_of(self.args, token=token, private=private)
            self.repository.create()
            self.hub_model_id = self.repository.name

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: str | None,
    ) -> CommitInfo | Future | None:
        """Save the model and publish it as `uniter push` does. `card` goes to `create_model_card`."""
        self.save_model(_internal_call=True)
        if card:
            self.create_model_card(**card)
        job = self.publish_saved(commit_message, token=token, revision=revision, private=private)
        return job.result() if job and blocking else job

    def publish_saved(self, message: str | None, **repository: str | bool | None) -> Future | None:
        """Start to publish the model that is in the output folder."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if not self.is_world_process_zero():
            return None
        return self.uploads.start(Path(self.args.output_dir), repository_of(self.args, **repository), message)


def _weights_called(model: PreTrainedModel, part: str) -> list[torch.nn.Parameter]:
    if not (weights := [weight for name, weight in model.named_parameters() if part in name]):
        raise UserError(f"The model has no weight with '{part}' in its name. Correct --freeze, or the objectives.")
    return weights


def _dataset_scores(metrics: dict[str, float]) -> Scores:
    return Scores(metrics, {"validation": {name.removeprefix("eval_"): value for name, value in metrics.items()}})


def _numbers(figures: Metrics, prefix: str) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in figures.items() if not isinstance(value, str)}


class _Events(TrainerCallback):
    """Two moments for which Trainer has no method to override."""

    def __init__(self, trainer: UniterTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.trainer.begin_updates()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if (stream := self.trainer.stream) is None:
            return
        state.epoch = state.global_step / stream.updates_per_epoch
        if state.epoch.is_integer() and state.global_step < state.max_steps:  # Trainer knows only of the last one
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and state.epoch >= args.eval_delay
            control.should_save |= args.save_strategy == "epoch"


def _skeleton_of(model: PreTrainedModel, plugin: FullyShardedDataParallelPlugin) -> PreTrainedModel:
    """The model without its values, taken before it is sharded."""
    if plugin.fsdp_version != 2 or plugin.cpu_ram_efficient_loading:
        raise UserError("Set `fsdp_version: 2` and `fsdp_cpu_ram_efficient_loading: false`, as in examples/fsdp.yaml.")
    return copy.deepcopy(model).to("meta")


def _require_finite(model: PreTrainedModel, is_sharded: bool, step: int) -> None:
    weights = (getattr(weight, "to_local", weight.detach)() for weight in model.parameters())
    is_finite = all(bool(weight.isfinite().all()) for weight in weights)
    if not all(gather(is_finite) if is_sharded else [is_finite]):
        raise UserError(
            f"The weights are no longer finite after update {step}, so they are not saved. "
            f"Lower the learning rate, or train without fp16."
        )


def _unsharded(model: PreTrainedModel, skeleton: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Scoring calls the model's parts, and processes take unequal numbers of batches. FSDP allows neither."""
    whole = copy.deepcopy(skeleton, {id(skeleton.config): model.config}).to_empty(device=device)
    whole.tie_weights()
    whole.load_state_dict({name: whole_tensor(value) for name, value in model.state_dict().items()})
    return whole


def _fill_unused_moments(optimizer: torch.optim.Optimizer) -> None:
    """FSDP refuses to load a state that lacks a weight, and unused heads have had no gradient yet."""
    template: dict[str, torch.Tensor] = next(iter(optimizer.state.values()), {})
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        if template and not optimizer.state[weight]:
            zeros = {name: torch.zeros_like(weight if value.ndim else value) for name, value in template.items()}
            optimizer.state[weight] = zeros


class Teacher:
    """It reads the student's batches: the same pairs and masks, through its own tokenizer where that differs."""

    def __init__(self, source: TeacherSource, task: Task, student: Collator, device: torch.device) -> None:
        model, processor = load_model(source, task.name) if isinstance(source, str | os.PathLike) else source
        self.model, self.task, self.student = model.to(device).eval(), task, student
        self.name = model.name_or_path or "The teacher"
        self.sources: Sequence[str] = model.start_sources
        if task.name not in model.tasks:
            raise UserError(f"{self.name} is a {model.task} model, and cannot teach {task.name}.")
        if student.config.num_hard_negatives and "num_hard_negatives" in task.settings:
            raise UserError("A teacher needs the student to train on every pair. Give --num-hard-negatives 0.")
        if model.config.problem_type != student.config.problem_type and "problem_type" in task.settings:
            raise UserError(f"{self.name} does {model.config.problem_type}, not {student.config.problem_type}.")
        config = copy.deepcopy(student.config)  # batches keep the student's shape and labels
        config.update({name: getattr(model.config, name) for name in INPUT_FIELDS})
        self.collator = replace(student, processor=processor, config=config)
        self.reads_alike = (
            processor.tokenizer.get_vocab() == student.processor.tokenizer.get_vocab()
            and model.config.vocab_size == student.config.vocab_size
            and model.config.max_position_embeddings >= student.config.max_position_embeddings
        )
        self.columns = self._label_columns() if task.names_its_logits else None

    def _label_columns(self) -> list[int]:
        known, names = label_indices(self.model.config.id2label), self.student.config.labels
        if names == self.model.config.labels:
            return list(range(len(names)))
        if unknown := [name for name in names if plain_label(name) not in known]:
            raise UserError(
                f"{self.name} lacks {len(unknown)} of the student's labels, such as '{unknown[0]}'. "
                f"Train both on the same labels."
            )
        return [known[plain_label(name)] for name in names]

    def check(self, examples: Examples, mix: Mapping[str, float]) -> None:
        self.collator.check_features(examples)
        self.collator.mix(examples, mix)
        if self.reads_alike:
            return
        if any(examples.table[ids].null_count < len(examples) for _, ids in self.collator.segments):
            raise UserError(f"{self.name} has another vocabulary, so the table must give text, not token ids.")
        if untaught := ", ".join(one.name for one in self.student.objectives_of(mix) if one.needs_labels):
            logger.warning("%s has another vocabulary, so %s is learnt from the labels alone.", self.name, untaught)
        self.student.share_draws(examples, self.collator)

    def loss(
        self, logits: torch.Tensor, inputs: Inputs, drawn: Drawn | None, temperature: float
    ) -> torch.Tensor | None:
        """The student's distance from the teacher on the batch `inputs`, or None if it cannot teach this objective."""
        objective = drawn[2] if drawn else str(inputs.get("objective", self.task.name))
        needs_labels = any(one.needs_labels for one in self.student.objectives_of([objective]))
        if not self.reads_alike:
            if drawn is None:
                raise UserError(f"{self.name} has another vocabulary, so it needs the result of `load_examples`.")
            if needs_labels:
                return None
            inputs = self.collator.collate(*drawn)
        given = {name: value for name, value in inputs.items() if name != "labels" or needs_labels}
        with torch.no_grad():
            taught = forward(self.model, given).logits.float()
        taught = taught if self.columns is None else taught[:, self.columns]
        return self.task.soft_loss(logits.float(), taught, temperature, objective, self.student.config)
