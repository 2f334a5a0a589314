"""One run: what it reads, how its folder recognises it, and the trainer that is made for it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from transformers import set_seed
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import load_model, read_config
from ..data.examples import Examples
from ..data.splits import SplitPlan
from ..data.table_photos import Photos
from ..fitting.starting import prepare_model
from ..original.region_records import Selection
from ..processing.extractor_base import Extractor
from ..runtime.errors import UserError
from ..runtime.processes import on_main
from ..tasks.answer_lists import read_answer_list
from ..tasks.collator import Collator
from ..tasks.registry import get_collator, get_task
from ..tasks.task import label_names
from .arguments import UniterTrainingArguments, examples_per_update, parts_per_update
from .best import watch_for_best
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
        args, data, options, settings = self.args, self.data, self.plan.options, self.settings
        set_seed(args.seed)
        seen = data.whole if get_task(self.plan.task).labels_are_closed else data.corpora
        state = on_main(self.folder.state_to_resume) if self.split.released else None
        if state and (matcher := read_config(state).entries.get("matcher")):  # which no new run would get
            self.start.config.additions = {**self.start.config.entries, "matcher": matcher}
        model, processor = prepare_model(seen, self.start, settings, device=args.device)
        del self.start  # its weights would stay in memory for the whole run
        model.config.training_inputs = data.training_inputs
        collator = get_collator(self.plan.task, processor, model.config, **settings)
        corpora = [
            Corpus(_short_enough(examples, collator, settings.get("max_train_tokens")), entry.mix, entry.ratio)
            for examples, entry in zip(data.corpora, self.split.corpora, strict=True)
        ]
        if options.get("lora"):
            from ..checkpoints.adapters import add_lora

            model = add_lora(model, **({"rank": options["lora_rank"]} if "lora_rank" in options else {}))
        watched, keep_best = self._schedule_evaluation(collator)
        trainer = UniterTrainer(
            *(model, args, collator, corpora, _one_or_all(watched), processor),
            teacher=self.teacher,
            keep_best=keep_best,
            allow_overlap=True,  # the split plan has seen to it
        )
        trainer.settings = settings
        assert trainer.stream is not None
        updates, parts = trainer.stream.num_updates, parts_per_update(args)
        batch = f"{args.batch_tokens} tokens" if args.batch_tokens else f"{examples_per_update(args)} examples"
        logger.info(
            "Training for %d updates. Effective batch: %s%s.", updates, batch, f", in {parts} parts" * (parts > 1)
        )
        return run_to_the_end(trainer, self.folder, updates, _one_or_all(data.validation))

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
