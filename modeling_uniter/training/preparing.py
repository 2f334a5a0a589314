"""One run: what it reads, how its folder recognises it, and the trainer that is made for it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import set_seed
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from ..checkpoints.checkpoint import ENCODER, Checkpoint
from ..checkpoints.loading import load_model, read_config
from ..data.examples import Examples
from ..data.splits import SplitPlan
from ..data.table_photos import Photos
from ..fitting.starting import prepare_model
from ..model.modeling_uniter import UniterPreTrainedModel
from ..original.region_records import Selection
from ..processing.extractor_base import Extractor
from ..runtime.errors import UserError
from ..runtime.processes import on_main
from ..tasks.collator import Collator
from ..tasks.registry import get_collator, get_task
from ..tasks.task import label_names
from ..tasks.vqa import read_answer_list
from .arguments import UniterTrainingArguments, examples_per_update, parts_per_update
from .best import watch_for_best
from .distillation import INPUT_FIELDS
from .finishing import Result, run_to_the_end
from .parts import read_training_data
from .plan import INPUT_OPTIONS, RunPlan
from .run_folder import TASK, RunFolder
from .start import extractor_of
from .stream import Corpus
from .trainer import UniterTrainer

logger = logging.getLogger(__name__)


@dataclass
class Run:
    plan: RunPlan
    start: Checkpoint
    args: UniterTrainingArguments
    splits: Callable[..., SplitPlan]  # takes `released`
    overwrite: bool
    images: Photos | None
    extractor: str | Extractor | None
    encoding: str | None

    def __post_init__(self) -> None:
        plan, options = self.plan, self.plan.options
        self.teacher = load_model(options["teacher"], plan.task) if "teacher" in options else None
        models = [*self.start.sources, *(self.teacher[0].start_sources if self.teacher else ())]
        self.folder = RunFolder(Path(self.args.output_dir), self.overwrite, plan.resume, models)

    def recognise(self) -> Result | None:
        """Read the data. Returns the figures of a folder that holds this run, finished, and refuses another run's."""
        self._read(first_release=on_main(self.folder.continues_first_release))
        if self.split.released and not self.folder.resume and not on_main(self.folder.same_run):
            self._read(first_release=False)  # it is replaced
        return on_main(self.folder.stored_result)

    def _read(self, first_release: bool) -> None:
        if self.start.config.converted and not first_release:
            self.plan = self.plan.for_the_papers_model()
        plan = self.plan
        self.settings, self.split = plan.settings, self.splits(released=first_release)
        if not self.split.has_validation:
            plan.require_no_evaluation()
        by_content = (*INPUT_OPTIONS, *([] if first_release else ["answers"]))
        options = {name: value for name, value in (plan.options | self.settings).items() if name not in by_content}
        batch = self.args.batch_tokens or examples_per_update(self.args)
        self.folder.set_options(
            options | {"validation_fraction": self.split.fraction, "the batch": batch}, first_release
        )
        on_main(self.folder.stored_result)  # other options and a user's files are refused before any photo is read

        if "answers" in self.settings:
            self.settings["answers"] = read_answer_list(self.settings["answers"], self.encoding)
        elif self.teacher and "answers" in get_task(plan.task).settings and self.start.config.task != plan.task:
            self.settings["answers"] = label_names(self.teacher[0].config)
        self.data = read_training_data(
            plan.task,
            self.split,
            images=self.images,
            store=self.folder.path / "regions",
            make_extractor=partial(
                extractor_of, self.start, self.extractor, self.folder.path / "regions", self.args.use_cpu
            ),
            selection=Selection.from_options(plan.options),
            answers=self._answers,
        )
        teacher = self.teacher and self.teacher[0]
        if first_release:
            models = {
                "the starting model": self.start.sampled_digest(),
                "the teacher": teacher and teacher.start_sampled_digest,
            }
        else:
            models = {"the starting model": self.start.digest(), "the teacher": teacher and teacher.start_digest}
            models |= {TASK: plan.task, "the answer list": self.settings.get("answers")}
        self.folder.set_inputs(self.data.identity | models)

    def _answers(self) -> list[str] | None:
        own = label_names(self.start.config) if self.start.config.task == self.plan.task else None
        return self.settings.get("answers", own)

    def train(self) -> Result:
        args, data, settings = self.args, self.data, self.settings
        set_seed(args.seed)
        aside = list(data.validation.values()) if self.split.fraction else []
        state = on_main(self.folder.state_to_resume) if self.split.released else None
        if state and (matcher := read_config(state).entries.get("matcher")):  # which no new run would get
            self.start.config.additions = {**self.start.config.entries, "matcher": matcher}
        model, processor = prepare_model(data.corpora, self.start, settings, args.device, aside)
        given = self.start.name if self._is_rival(model) else None
        del self.start  # its weights would stay in memory for the whole run
        collator = get_collator(self.plan.task, processor, model.config, **settings)
        corpora = [
            Corpus(_short_enough(examples, collator, settings.get("max_train_tokens")), entry.mix, entry.ratio)
            for examples, entry in zip(data.corpora, self.split.corpora, strict=True)
        ]
        watched, keep_best = self._schedule_evaluation(collator)
        trainer = UniterTrainer(
            *(self._as_trained(model), args, collator, corpora, _one_or_all(watched), processor),
            teacher=self.teacher,
            keep_best=keep_best,
            allow_overlap=True,  # the split plan has seen to it
        )
        trainer.settings, trainer.final_dataset = settings, _one_or_all(data.validation)
        if given:
            trainer.given_start = lambda: self._as_trained(load_model(given, self.plan.task)[0].to(args.device))
        assert trainer.stream is not None
        updates, parts = trainer.stream.num_updates, parts_per_update(args)
        batch = f"{args.batch_tokens} tokens" if args.batch_tokens else f"{examples_per_update(args)} examples"
        logger.info(
            "Training for %d updates. Effective batch: %s%s.", updates, batch, f", in {parts} parts" * (parts > 1)
        )
        return run_to_the_end(trainer, self.folder, updates)

    def _as_trained(self, model: UniterPreTrainedModel) -> UniterPreTrainedModel:
        options, model.config.training_inputs = self.plan.options, self.data.training_inputs
        if not options.get("lora"):
            return model
        from ..checkpoints.adapters import add_lora

        return add_lora(model, **({"rank": options["lora_rank"]} if "lora_rank" in options else {}))

    def _is_rival(self, model: UniterPreTrainedModel) -> bool:
        """Whether the checkpoint as it was given does this run's job too, and differs from the fitted `model`."""
        start, task, state = self.start, get_task(self.plan.task), model.state_dict()
        shared = [*INPUT_FIELDS, *["id2label", "problem_type"] * (task.labels_are_closed or "answers" in self.settings)]
        does_the_job = (
            start.config.task in (task.name, *task.also_runs)
            and self.plan.options.keys().isdisjoint(("tokenizer", "model_config"))
            and not any(name.startswith(ENCODER) for name in model.new_weights)
            and all(getattr(start.config, name) == getattr(model.config, name) for name in shared)
            and start.config.entries.get("aligned") == model.config.entries.get("aligned")
        )
        changed = (not torch.equal(state[name].cpu(), start.state[name]) for name in state.keys() & start.state)
        return does_the_job and (start.config.entries != model.config.entries or any(changed))

    def _schedule_evaluation(self, collator: Collator) -> tuple[dict[str, Examples], bool]:
        """The examples to evaluate during training, and whether the best weights are kept in memory."""
        args, validation = self.args, self.data.validation
        if not validation:
            args.eval_strategy, args.metric_for_best_model = IntervalStrategy.NO, None
        elif self.plan.keeps_best and not self.split.released:
            return watch_for_best(args, collator, validation), True
        elif self.plan.keeps_best and args.metric_for_best_model:  # its best weights so far are in a saved state
            args.load_best_model_at_end, args.save_steps = True, args.eval_steps
            args.save_strategy = SaveStrategy(args.eval_strategy.value)
        return validation, False


def _one_or_all(sets: dict[str, Examples]) -> Examples | dict[str, Examples] | None:
    return sets if len(sets) > 1 else next(iter(sets.values()), None)


def _short_enough(examples: Examples, collator: Collator, limit: int | None) -> Examples:
    if limit is None or not (too_long := collator.word_counts(examples) > limit).any():
        return examples
    if too_long.all():
        raise UserError(f"{examples.where(0)} and on: every text has over {limit} tokens. Raise --max-train-tokens.")
    logger.warning("Left out %d of %d examples with over %d tokens.", too_long.sum(), len(examples), limit)
    return examples.select(np.flatnonzero(~too_long))
