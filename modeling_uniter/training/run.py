"""`uniter train` as a function: from a run's options to its start, its data, its trainer and its finished folder."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import set_seed
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from ..checkpoints.checkpoint import ENCODER, Checkpoint
from ..checkpoints.hub_files import CONFIG
from ..checkpoints.loading import load_model, read_checkpoint, read_config
from ..checkpoints.publishing import push_to_hub
from ..checkpoints.starter import TEXT_MODEL, located, shared_space, suits_starter, versioned
from ..data.examples import Examples, TrainingInputs, for_training
from ..data.extraction import extract_regions, extractor_for
from ..data.splits import SplitPlan
from ..data.store import require_same_features
from ..data.table_photos import Photos, extract_named, without_photos
from ..data.tables import TableSource
from ..inference.opening import Answers, RegionsLike, is_selected, open_regions, read_examples, with_databases
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterPreTrainedModel
from ..original.databases import Selection
from ..processing.extractor_base import Extractor, require_same_extractor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest, identity_of, sole_writer
from ..runtime.processes import on_every_process, on_main
from ..sentences.describing import describe_regions
from ..tasks.collator import Collator
from ..tasks.pretrain import PreTraining
from ..tasks.registry import get_collator, get_task
from ..tasks.vqa import read_answer_list
from .arguments import (
    INPUT_OPTIONS,
    Recipe,
    RunPlan,
    UniterTrainingArguments,
    checked_options,
    examples_per_update,
    parts_per_update,
)
from .reporting import checked_seeds, provenance, repository_of, train_each_seed
from .run_folder import ANSWERS, TASK, RunFolder, defaults_of, options_identity, require_whole
from .starting import prepare_model, wants_text_model
from .stream import Corpus
from .trainer import INPUT_FIELDS, UniterTrainer
from .validation import Sets, watch_for_best

logger = logging.getLogger(__name__)

Result = dict[str, object]
REGIONS = "regions"  # in a run's folder, the store of the photos that it extracted


def train_model(
    task: str,
    train: TableSource | None = None,
    *,
    output_dir: PathLike,
    validation: TableSource | None = None,
    validation_fraction: float | None = None,
    regions: RegionsLike = None,
    extra_regions: RegionsLike = None,
    images: Photos | None = None,
    extractor: str | Extractor | None = None,
    train_split: str | None = None,
    validation_split: str | None = None,
    allow_overlap: bool = False,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    list_separator: str | None = None,
    recipe: Recipe = None,
    remap: Mapping[str, str] | None = None,
    original_gpus: int | None = None,
    overwrite: bool = False,
    seeds: Sequence[int] | None = None,
    **options: object,
) -> Result:
    """Train, save the model, and return the training and validation figures.

    Calling it again goes on from the last saved state or, if the run is finished, returns its figures.

    Args:
        task: The task's name.
        train: A table or a list of them. Where it has a `split` column, its training and validation rows are used.
            Without one, pre-training takes the rule-made statements of `describe_regions`.
        output_dir: The run's folder. Nothing in it is replaced that a run did not write.
        validation: Other tables to validate on. The run ends with the weights that did best on them.
        validation_fraction: Or the share of the training photos to validate on.
        regions: A store or its path, a list of them, or a dictionary of `Regions`.
        extra_regions: A second store, whose regions follow each photo's own.
        images: In place of `regions`, photos to extract into `output_dir/regions`.
        extractor: For `images`; by default the starting model's.
        train_split: The split of `train` to train on, or "all".
        validation_split: The split of `validation`, or else of `train`, to validate on.
        allow_overlap: Validate on photos that are trained on too.
        columns: Our column names to the tables', such as `{"text": "caption"}`.
        encoding: Of text tables; UTF-8 by default.
        list_separator: What separates the items of a list that a cell holds.
        recipe: A recipe's name, file or options.
        remap: The folders of one of the original's JSON configs, to yours.
        original_gpus: That config's GPU count, if its name does not give it.
        overwrite: Replace another run in `output_dir`.
        seeds: Train once with each, into `output_dir/seed-N`. The result has each one's figures under `seeds`, and
            their `mean` and `std`.
        options: They beat the recipe's: `model`, `tokenizer`, `teacher`, `lora`, `lora_rank`, the task's settings, and
            the fields of `UniterTrainingArguments`.
    """
    if seeds is not None:
        given: dict[str, Any] = {
            name: list(value) if isinstance(value, Iterator) else value for name, value in locals().items()
        }
        if options.get("push_to_hub") or Path(str(options.get("resume_from_checkpoint"))).is_dir():
            raise UserError("--push-to-hub, and a state to resume from, are for one run. Leave them out with --seeds.")
        given = given.pop("options") | given | {"seeds": None}
        return train_each_seed(partial(train_model, **given), checked_seeds(seeds, options), Path(output_dir))
    if regions is not None and (images or extractor):
        raise UserError("Give --regions, or --images with an extractor, not both.")
    plan = RunPlan(task, checked_options(options, "train", task), recipe, remap, original_gpus)
    path, store = Path(output_dir), Path(output_dir, REGIONS)
    defaults = defaults_of(path, overwrite, plan.resume)
    start = _choose_start(plan, defaults.starter_version, regions, extractor, store)
    plan = replace(plan, recipe=defaults.recipe if recipe is None else recipe, defaults=defaults.options)
    plan = plan.for_start(start.config)
    args = plan.arguments(output_dir)
    if train is None and task == PreTraining.name and (regions or images) and not plan.data_sets("corpora"):
        if images:
            extractor = _extractor_of(start, extractor, store, args.use_cpu)
            regions, images = extract_regions(images, store, extractor, shared=True), None
        describe_regions(open_regions(regions), described := path / "described", seed=args.seed)
        train = described / "pretrain.jsonl"
    split = partial(
        SplitPlan.of,
        train,
        validation,
        train_split=train_split,
        validation_split=validation_split,
        validation_fraction=validation_fraction,
        allow_overlap=allow_overlap,
        corpora=plan.data_sets("corpora"),
        validation_sets=plan.data_sets("validation_sets"),
        columns=columns,
        encoding=encoding,
        list_separator=list_separator,
        regions=regions,
        extra_regions=extra_regions,
    )(**defaults.splits)  # a stored run's own beat these
    run = _Run(plan, start, args, split, RunFolder(path, overwrite, plan.resume, defaults))
    del start  # its weights would stay in memory for the whole run
    if result := run.recognise(images, extractor, encoding):
        logger.info("%s already holds this run, finished. To train it again, add --overwrite.", output_dir)
        if args.push_to_hub:
            hub = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
            on_main(lambda: push_to_hub(output_dir, repository_of(args).name, **hub))
        return result
    return _train_to_the_end(run.make_trainer(), plan, run.folder)


def _choose_start(
    plan: RunPlan, version: int, regions: RegionsLike, extractor: str | Extractor | None, store: Path
) -> Checkpoint:
    """`version` is the one that `starter` means for this run."""
    if (model := plan.options.get("model")) is None:
        model, options = TEXT_MODEL, replace(plan, starter_version=version).options
        # The paper's recipes, and the additions for other features, start from the text model.
        if "model" in options and not wants_text_model(options):
            source = open_regions(regions or next((entry.get("regions") for entry in plan.data_sets("corpora")), None))
            settings = extractor_for(store, extractor).settings if source is None else source.extractor
            if suits_starter(settings) or (source is not None and source.without_photos):
                model = options["model"]
    name = located(versioned(model, version), plan.task)
    return read_checkpoint(name, plan.options.get("model_config"), plan.options.get("tokenizer"))


def _extractor_of(start: Checkpoint, given: str | Extractor | None, store: Path, use_cpu: bool) -> Extractor:
    """For a run's photos. The starter's descendants adapt to any detector."""
    processor, device = start.processor, "cpu" if use_cpu else None
    if given is None and processor.extractor is not None:
        return processor.get_extractor(device)
    chosen = extractor_for(store, given, device=device)
    needed = shared_space(processor.extractor) if start.config.is_aligned else processor.extractor
    require_same_extractor(needed, chosen.settings, start.name, "this run")
    return replace(chosen, device=device) if device and chosen.device != device else chosen


def read_data_sets(
    task: str,
    plan: SplitPlan,
    images: Photos | None,
    store: Path,
    make_extractor: Callable[[], Extractor],
    selection: Selection | None = None,
    answers: Answers = lambda: None,
) -> list[Examples]:
    """Each corpus, and then each validation set. The photos of those without regions are extracted into `store`."""
    entry, data_sets = get_task(task), [*plan.corpora, *plan.validation]
    if images and all(data.regions is not None for data in data_sets):
        raise UserError("Give --regions or --images, not both.")
    tables = [with_databases(task, data.tables, answers) for data in data_sets]
    corpora = [[for_training(table, entry.columns) for table in own] for own in tables[: len(plan.corpora)]]
    parts = [read_examples(task, own) for own in corpora]
    fed = TrainingInputs.used_by(parts)
    validation = [[fed.reading(table, entry.columns) for table in own] for own in tables[len(plan.corpora) :]]
    parts += [read_examples(task, own) for own in validation]
    for examples in parts:
        entry.require_targets(examples)
        fed.require_text(examples)

    if bare := [place for place, data in enumerate(data_sets) if data.regions is None]:
        theirs = [table for place in bare for table in (corpora + validation)[place]]
        found, report = extract_named(
            [parts[place] for place in bare], theirs, entry.columns, images, store, make_extractor, shared=True
        )
        for place, examples in zip(bare, found, strict=True):
            parts[place] = without_photos(examples, report.skipped)
    named = [(store if data.regions is None else data.regions, data.extra_regions) for data in data_sets]
    different = {id(regions): regions for pair in named for regions in pair}  # so that each is opened once
    opened = {key: open_regions(regions, selection) for key, regions in different.items()}
    for place, (regions, extra) in enumerate(named):
        parts[place] = parts[place].with_regions(opened[id(regions)], opened[id(extra)], as_written=place not in bare)
        require_same_features(parts[0].regions, parts[place].regions)
    return parts


def _whole_digest(examples: Examples) -> str:
    """`Examples.digest` does not see inside an image database."""
    return digest(examples.digest(), examples.photo_hashes) if is_selected(examples.regions) else examples.digest()


class _Run:
    """What one run reads, how its folder recognises it, and its training."""

    def __init__(
        self, plan: RunPlan, start: Checkpoint, args: UniterTrainingArguments, split: SplitPlan, folder: RunFolder
    ) -> None:
        self.plan, self.start, self.args, self.split, self.folder = plan, start, args, split, folder
        self.task, self.settings = get_task(plan.task), plan.settings
        self.teacher = load_model(plan.options["teacher"], plan.task) if "teacher" in plan.options else None
        folder.models = [*start.sources, *(self.teacher[0].start_sources if self.teacher else ())]

    def recognise(
        self, images: Photos | None, extractor: str | Extractor | None, encoding: str | None
    ) -> Result | None:
        """Read the data. Returns the figures of a folder that holds this run, finished, and refuses another run's."""
        plan, start, folder, settings = self.plan, self.start, self.folder, self.settings
        if not self.split.has_validation:
            plan.require_no_evaluation()
        options = {name: value for name, value in (plan.options | settings).items() if name not in INPUT_OPTIONS}
        batch = self.args.batch_tokens or examples_per_update(self.args)
        folder.options = options_identity(options | {"validation_fraction": self.split.fraction, "the batch": batch})
        on_main(folder.stored_result)  # other options and a user's files are refused before any photo is read

        teacher, named = self.teacher and self.teacher[0], settings.get("answers")
        own_answers = list(start.config.labels) if start.config.task == plan.task else None
        if named is not None:
            settings["answers"] = read_answer_list(named, encoding)
        elif teacher and "answers" in self.task.settings and own_answers is None:
            settings["answers"] = list(teacher.config.labels)
        parts = self._read(images, extractor, settings.get("answers", own_answers))

        now = self._inputs(map(_whole_digest, parts), start.digest(), teacher and teacher.start_digest)
        former = self._inputs(
            map(Examples.digest, parts), start.sampled_digest(), teacher and teacher.start_sampled_digest
        )
        folder.inputs = identity_of(now | {TASK: plan.task, ANSWERS: settings.get("answers")})
        folder.former_inputs = identity_of(former | {ANSWERS: named})
        return on_main(folder.stored_result)

    def _read(self, images: Photos | None, extractor: str | Extractor | None, answers: list | None) -> list[Examples]:
        """Sets the examples to train and to validate on, and returns those of each data set before any are split."""
        split, store, selection = self.split, self.folder.path / REGIONS, Selection.from_options(self.plan.options)
        make_extractor = partial(_extractor_of, self.start, extractor, store, self.args.use_cpu)
        parts = read_data_sets(self.plan.task, split, images, store, make_extractor, selection, lambda: answers)
        self.corpora, sets = split.divide(parts)
        self.validation = _by_name(sets, [data.name for data in split.validation or split.corpora])
        boxes = asdict(selection) if selection and is_selected(parts[0].regions) else None
        self.fed = TrainingInputs.used_by(parts[: len(split.corpora)], boxes)
        return parts

    def _inputs(self, contents: Iterator[str], start: str, teacher: object) -> dict[str, object]:
        return {
            "the training data": [(next(contents), data.mix, data.ratio) for data in self.split.corpora],
            "the validation data": [(next(contents), data.name) for data in self.split.validation],
            "the starting model": start,
            "the teacher": teacher,
        }

    def make_trainer(self) -> UniterTrainer:
        args, settings, sets = self.args, self.settings, self.validation
        set_seed(args.seed)
        if state := on_main(self.folder.state_to_resume):
            _take_matcher(self.start.config, state)
        aside = list(sets.values()) if self.split.fraction else []
        model, processor = prepare_model(self.corpora, self.start, settings, args.device, aside)
        given = self.start.name if self._is_rival(model) else None
        del self.start  # its weights would stay in memory for the whole run
        collator = get_collator(self.plan.task, processor, model.config, **settings)
        corpora = [
            Corpus(_short_enough(examples, collator, settings.get("max_train_tokens")), entry.mix, entry.ratio)
            for examples, entry in zip(self.corpora, self.split.corpora, strict=True)
        ]
        keep_best = bool(sets) and self.plan.keeps_best
        if keep_best and self.folder.defaults.saves_best:
            keep_best, args.load_best_model_at_end = False, True
            args.save_strategy, args.save_steps = SaveStrategy(args.eval_strategy.value), args.eval_steps
        watched = watch_for_best(args, collator, sets) if keep_best else None
        if not sets:
            args.eval_strategy, args.metric_for_best_model = IntervalStrategy.NO, None
        trainer = UniterTrainer(
            *(self._as_trained(model), args, collator, corpora, sets or None, processor),
            teacher=self.teacher,
            keep_best=keep_best,
            allow_overlap=True,  # the split plan has seen to it
        )
        trainer.settings, trainer.watched, trainer.inputs = settings, watched, self.folder.models
        if given:
            trainer.given_start = lambda: self._as_trained(load_model(given, self.plan.task)[0].to(args.device))
        return trainer

    def _as_trained(self, model: UniterPreTrainedModel) -> UniterPreTrainedModel:
        options, model.config.training_inputs = self.plan.options, self.fed.to_dict()
        if not options.get("lora"):
            return model
        from ..checkpoints.adapters import add_lora

        return add_lora(model, **({"rank": options["lora_rank"]} if "lora_rank" in options else {}))

    def _is_rival(self, model: UniterPreTrainedModel) -> bool:
        """Whether the checkpoint as it was given does this run's job too, and differs from the fitted `model`."""
        start, task, state = self.start, self.task, model.state_dict()
        has_labels = task.labels_are_closed or "answers" in self.settings
        shared = (*INPUT_FIELDS, "id2label", "problem_type") if has_labels else INPUT_FIELDS
        does_the_job = (
            start.config.task in (task.name, *task.also_runs)
            and self.plan.options.keys().isdisjoint(("tokenizer", "model_config"))
            and not any(name.startswith(ENCODER) for name in model.new_weights)
            and all(getattr(start.config, name) == getattr(model.config, name) for name in shared)
            and start.config.entries.get("aligned") == model.config.entries.get("aligned")
        )
        changed = (not torch.equal(state[name].cpu(), start.state[name]) for name in state.keys() & start.state)
        return does_the_job and (start.config.entries != model.config.entries or any(changed))


def _take_matcher(start: UniterConfig, state: Path) -> None:
    """A state may have an answer matcher, which no new run gets."""
    require_whole(state)
    if (state / CONFIG).exists() and (matcher := read_config(state).entries.get("matcher")):
        start.additions = {**start.entries, "matcher": matcher}


def _by_name(sets: Sequence[Examples], names: Sequence[str | None]) -> Sets:
    """Several sets' figures begin with their names. A set whose name is missing or taken is called after its place."""
    named: Sets = {}
    for place, (examples, name) in enumerate(zip(sets, names, strict=False), 1):
        named[name if name and name not in named else f"{name or 'set'}{place}"] = examples
    return {None: sets[0]} if len(sets) == 1 else named


def _short_enough(examples: Examples, collator: Collator, limit: int | None) -> Examples:
    if limit is None or not (too_long := collator.word_counts(examples) > limit).any():
        return examples
    if too_long.all():
        raise UserError(f"{examples.where(0)} and on: every text has over {limit} tokens. Raise --max-train-tokens.")
    logger.warning("Left out %d of %d examples with over %d tokens.", too_long.sum(), len(examples), limit)
    return examples.select(np.flatnonzero(~too_long))


def _train_to_the_end(trainer: UniterTrainer, plan: RunPlan, folder: RunFolder) -> Result:
    assert trainer.stream is not None
    args = trainer.args
    plan.fit_length(args, trainer.stream.updates_per_epoch)
    updates, parts = trainer.stream.num_updates, parts_per_update(args)
    batch = f"{args.batch_tokens} tokens" if args.batch_tokens else f"{examples_per_update(args)} examples"
    logger.info("Training for %d updates. Effective batch: %s%s.", updates, batch, f", in {parts} parts" * (parts > 1))

    def on_savers(work: Callable[[], None]) -> None:
        on_every_process(work if args.should_save else lambda: None)

    def save() -> None:
        trainer.stop_sharding()
        on_every_process(lambda: trainer.save_model(_internal_call=True))  # not pushed: the card lacks the results

    with ExitStack() as held:
        on_main(lambda: held.enter_context(sole_writer(folder.path)))
        if result := on_main(folder.stored_result):  # another process may have finished it meanwhile
            return result
        state = on_main(folder.state_to_resume)
        trainer.run_id, trainer.when_trained = on_main(folder.run_id), save
        trainer.require_resumable(state)
        on_savers(lambda: folder.begin(state, updates, provenance(trainer)))
        figures = trainer.train(resume_from_checkpoint=state).metrics
        result = {"output_dir": args.output_dir, "task": trainer.model.task, "steps": trainer.state.global_step}
        if trainer.keep_best:
            result["best_step"] = trainer.state.best_global_step
        result |= {name: figures[name] for name in ("train_loss", "train_runtime")}
        if trainer.held_out:
            scores = trainer.score_at_the_end()
            result |= {name.removeprefix("eval_"): value for name, value in scores.metrics.items()}
            for measured in scores.results.values():
                result |= {name: value for name, value in measured.items() if isinstance(value, str)}
            on_savers(trainer.create_model_card)
        on_savers(trainer.save_state)
        on_savers(lambda: folder.finish(result, provenance(trainer)))
        if args.push_to_hub:
            on_every_process(lambda: bool((job := trainer.publish_saved("End of training")) and job.result()))
        return result
