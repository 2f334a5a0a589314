"""`uniter train` as a function: from a run's options to its start, its data, its trainer and its finished folder."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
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
from ..checkpoints.starter import SHARED_SPACE, TEXT_MODEL, located, shared_space, suits_starter, versioned
from ..data.examples import Examples, TrainingInputs, for_training
from ..data.extraction import extract_regions, extractor_for
from ..data.splits import SplitPlan
from ..data.store import RegionSource, require_same_features
from ..data.table_photos import Photos, extract_named, without_photos
from ..data.tables import TableSource
from ..inference.opening import Answers, RegionsLike, is_selected, open_regions, read_examples, with_databases
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterPreTrainedModel
from ..original.databases import Selection
from ..processing.extractor_base import Extractor, Settings, require_same_extractor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest, identity_of, sole_writer
from ..runtime.processes import on_every_process, on_main
from ..sentences.describing import describe_regions
from ..tasks.collator import Collator
from ..tasks.pretrain import PreTraining
from ..tasks.registry import get_collator, get_task
from ..tasks.task import label_names
from ..tasks.vqa import read_answer_list
from .arguments import INPUT_OPTIONS, RunPlan, UniterTrainingArguments, examples_per_update, parts_per_update
from .reporting import checked_seeds, provenance, repository_of, train_each_seed
from .run_folder import ANSWERS, TASK, Defaults, RunFolder, defaults_of, options_identity, require_whole
from .starting import prepare_model, wants_text_model
from .stream import Corpus
from .trainer import INPUT_FIELDS, UniterTrainer
from .validation import watch_for_best

logger = logging.getLogger(__name__)

Result = dict[str, object]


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
    recipe: PathLike | Mapping[str, object] | None = None,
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
    path, resume = Path(output_dir), RunPlan.of(task, recipe, remap, original_gpus, options).resume
    defaults, store = defaults_of(path, overwrite, resume), path / "regions"
    plans = partial(RunPlan.of, task, defaults.recipe if recipe is None else recipe, remap, original_gpus, options)
    plan, start = _choose_start(plans, regions, extractor, store, defaults.starter_version)
    plan.recipe = defaults.options | plan.recipe
    args = plan.arguments(output_dir)
    if train is None and task == PreTraining.name and (regions or images) and not plan.data_sets("corpora"):
        if images:
            extractor = _extractor_of(start, extractor, store, args.use_cpu)
            regions, images = extract_regions(images, store, extractor, shared=True), None
        describe_regions(open_regions(regions), described := path / "described", seed=args.seed)
        train = described / "pretrain.jsonl"
    splits = partial(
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
    )(**defaults.splits)
    run = _Run(plan, start, args, splits, overwrite, defaults)
    del start  # its weights would stay in memory for the whole run
    if result := run.recognise(images, extractor, encoding):
        logger.info("%s already holds this run, finished. To train it again, add --overwrite.", output_dir)
        if args.push_to_hub:
            hub = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
            on_main(lambda: push_to_hub(output_dir, repository_of(args).name, **hub))
        return result
    return run.train()


def _choose_start(
    plans: Callable[[int], RunPlan], regions: RegionsLike, extractor: str | Extractor | None, store: Path, version: int
) -> tuple[RunPlan, Checkpoint]:
    """`plans` gives the run's plan for a start that descends from a version of the starter or, for 0, from none."""
    plain, aligned = plans(0), plans(version)
    model = plain.options.get("model")
    if model is None:
        # The paper's recipes, and the additions for other features, start from the text model.
        is_wanted = "model" in aligned.options and not wants_text_model(aligned.options)
        regions = regions or next((entry.get("regions") for entry in plain.data_sets("corpora")), None)
        is_suited = is_wanted and suits_starter(_extractor_settings(regions, extractor, store))
        model = aligned.options["model"] if is_suited else TEXT_MODEL
    if "tokenizer" in plain.options and plain.options.get("lora"):
        raise UserError("An adapter keeps its base's words, so --tokenizer does not go with --lora.")
    name = located(versioned(model, version), plain.task)
    start = read_checkpoint(name, plain.options.get("model_config"), plain.options.get("tokenizer"))
    if start.config.is_aligned:
        return plans(2 if start.config.is_grounded else 1), start
    return plain.for_the_papers_model() if start.config.converted else plain, start


def _extractor_of(start: Checkpoint, given: str | Extractor | None, store: Path, use_cpu: bool) -> Extractor:
    """For a run's photos. The starter's descendants adapt to any detector."""
    processor, device = start.processor, "cpu" if use_cpu else None
    if given is None and processor.extractor is not None:
        return processor.get_extractor(device)
    chosen = extractor_for(store, given, device=device)
    needed = shared_space(processor.extractor) if start.config.is_aligned else processor.extractor
    require_same_extractor(needed, chosen.settings, start.name, "this run")
    return replace(chosen, device=device) if device and chosen.device != device else chosen


def _extractor_settings(regions: RegionsLike, extractor: str | Extractor | None, store: Path) -> Settings | None:
    source = open_regions(regions)
    if source is None:
        return extractor_for(store, extractor).settings
    return SHARED_SPACE if source.without_photos else source.extractor


@dataclass
class TrainingData:
    corpora: list[Examples]
    validation: dict[str, Examples]
    read: list[Examples]  # of each corpus and then each validation set, before any are split
    training_inputs: dict[str, object]


def read_training_data(
    task: str,
    plan: SplitPlan,
    *,
    images: Photos | None,
    store: Path,
    make_extractor: Callable[[], Extractor],
    selection: Selection | None,
    answers: Answers,
) -> TrainingData:
    """The photos of data sets that have no regions are extracted into `store`."""
    entry, data_sets = get_task(task), [*plan.corpora, *plan.validation]
    if images and all(data.regions is not None for data in data_sets):
        raise UserError("Give --regions or --images, not both.")
    tables = [with_databases(task, data.tables, answers) for data in data_sets]
    count, parts = len(plan.corpora), list[Examples]()
    for own in tables[:count]:
        own[:] = [for_training(table, entry.columns) for table in own]
        parts.append(read_examples(task, own))
    fed = TrainingInputs.used_by(parts)
    for own in tables[count:]:
        own[:] = [fed.reading(table, entry.columns) for table in own]
        parts.append(read_examples(task, own))
    for examples in parts:
        entry.require_targets(examples)
        fed.require_text(examples)

    if bare := [place for place, data in enumerate(data_sets) if data.regions is None]:
        theirs = [table for place in bare for table in tables[place]]
        found, report = extract_named(
            [parts[place] for place in bare], theirs, entry.columns, images, store, make_extractor, shared=True
        )
        for place, examples in zip(bare, found, strict=True):
            parts[place] = without_photos(examples, report.skipped)
    opened: dict[int, RegionSource | None] = {}

    def source(named: RegionsLike) -> RegionSource | None:
        if id(named) not in opened:
            opened[id(named)] = open_regions(named, selection)
        return opened[id(named)]

    for place, data in enumerate(data_sets):
        regions = source(store if data.regions is None else data.regions)
        parts[place] = parts[place].with_regions(regions, source(data.extra_regions), as_written=place not in bare)
        require_same_features(parts[0].regions, parts[place].regions)

    corpora, validation = plan.divide(parts)
    names = [data.name or f"set{place}" for place, data in enumerate(plan.validation or plan.corpora, 1)]
    boxes = asdict(selection) if selection and is_selected(parts[0].regions) else None
    fed = TrainingInputs.used_by(parts[:count], boxes)
    return TrainingData(corpora, dict(zip(names, validation, strict=False)), parts, fed.to_dict())


def _whole_digest(examples: Examples) -> str:
    """`Examples.digest` does not see inside an image database."""
    return digest(examples.digest(), examples.photo_hashes) if is_selected(examples.regions) else examples.digest()


class _Run:
    """What one run reads, how its folder recognises it, and its training."""

    def __init__(
        self,
        plan: RunPlan,
        start: Checkpoint,
        args: UniterTrainingArguments,
        split: SplitPlan,
        overwrite: bool,
        defaults: Defaults,
    ) -> None:
        self.plan, self.start, self.args, self.split, self.settings = plan, start, args, split, plan.settings
        self.teacher = load_model(plan.options["teacher"], plan.task) if "teacher" in plan.options else None
        models = [*start.sources, *(self.teacher[0].start_sources if self.teacher else ())]
        self.folder = RunFolder(Path(args.output_dir), overwrite, plan.resume, models, defaults)

    def recognise(
        self, images: Photos | None, extractor: str | Extractor | None, encoding: str | None
    ) -> Result | None:
        """Read the data. Returns the figures of a folder that holds this run, finished, and refuses another run's."""
        plan, folder, settings = self.plan, self.folder, self.settings
        if not self.split.has_validation:
            plan.require_no_evaluation()
        options = {name: value for name, value in (plan.options | settings).items() if name not in INPUT_OPTIONS}
        batch = self.args.batch_tokens or examples_per_update(self.args)
        folder.options = options_identity(options | {"validation_fraction": self.split.fraction, "the batch": batch})
        on_main(folder.stored_result)  # other options and a user's files are refused before any photo is read

        teacher, store, named = self.teacher and self.teacher[0], folder.path / "regions", settings.get("answers")
        if named is not None:
            settings["answers"] = read_answer_list(named, encoding)
        elif teacher and "answers" in get_task(plan.task).settings and self.start.config.task != plan.task:
            settings["answers"] = label_names(teacher.config)
        self.data = read_training_data(
            plan.task,
            self.split,
            images=images,
            store=store,
            make_extractor=partial(_extractor_of, self.start, extractor, store, self.args.use_cpu),
            selection=Selection.from_options(plan.options),
            answers=self._answers,
        )
        now = self._inputs(_whole_digest, self.start.digest(), teacher and teacher.start_digest)
        former = self._inputs(Examples.digest, self.start.sampled_digest(), teacher and teacher.start_sampled_digest)
        folder.inputs = identity_of(now | {TASK: plan.task, ANSWERS: settings.get("answers")})
        folder.former_inputs = identity_of(former | {ANSWERS: named})
        return on_main(folder.stored_result)

    def _inputs(self, content: Callable[[Examples], str], start: str, teacher: object) -> dict[str, object]:
        contents = map(content, self.data.read)
        return {
            "the training data": [(next(contents), data.mix, data.ratio) for data in self.split.corpora],
            "the validation data": [(next(contents), data.name) for data in self.split.validation],
            "the starting model": start,
            "the teacher": teacher,
        }

    def _answers(self) -> list[str] | None:
        own = label_names(self.start.config) if self.start.config.task == self.plan.task else None
        return self.settings.get("answers", own)

    def train(self) -> Result:
        args, data, settings = self.args, self.data, self.settings
        set_seed(args.seed)
        aside = list(data.validation.values()) if self.split.fraction else []
        if state := on_main(self.folder.state_to_resume):
            _take_matcher(self.start.config, state)
        model, processor = prepare_model(data.corpora, self.start, settings, args.device, aside)
        given = self.start.name if self._is_rival(model) else None
        del self.start  # its weights would stay in memory for the whole run
        collator = get_collator(self.plan.task, processor, model.config, **settings)
        corpora = [
            Corpus(_short_enough(examples, collator, settings.get("max_train_tokens")), entry.mix, entry.ratio)
            for examples, entry in zip(data.corpora, self.split.corpora, strict=True)
        ]
        keep_best = bool(data.validation) and self.plan.keeps_best
        if keep_best and self.folder.defaults.saves_best:
            keep_best, args.load_best_model_at_end = False, True
            args.save_strategy, args.save_steps = SaveStrategy(args.eval_strategy.value), args.eval_steps
        watched = watch_for_best(args, collator, data.validation) if keep_best else data.validation
        if not watched:
            args.eval_strategy, args.metric_for_best_model = IntervalStrategy.NO, None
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
        self.plan.fit_length(args, trainer.stream.updates_per_epoch)
        updates, parts = trainer.stream.num_updates, parts_per_update(args)
        batch = f"{args.batch_tokens} tokens" if args.batch_tokens else f"{examples_per_update(args)} examples"
        logger.info(
            "Training for %d updates. Effective batch: %s%s.", updates, batch, f", in {parts} parts" * (parts > 1)
        )
        return _run_to_the_end(trainer, self.folder, updates)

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


def _take_matcher(start: UniterConfig, state: Path) -> None:
    """A state may have an answer matcher, which no new run gets."""
    require_whole(state)
    if (state / CONFIG).exists() and (matcher := read_config(state).entries.get("matcher")):
        start.additions = {**start.entries, "matcher": matcher}


def _one_or_all(sets: dict[str, Examples]) -> Examples | dict[str, Examples] | None:
    return sets if len(sets) > 1 else next(iter(sets.values()), None)


def _short_enough(examples: Examples, collator: Collator, limit: int | None) -> Examples:
    if limit is None or not (too_long := collator.word_counts(examples) > limit).any():
        return examples
    if too_long.all():
        raise UserError(f"{examples.where(0)} and on: every text has over {limit} tokens. Raise --max-train-tokens.")
    logger.warning("Left out %d of %d examples with over %d tokens.", too_long.sum(), len(examples), limit)
    return examples.select(np.flatnonzero(~too_long))


def _run_to_the_end(trainer: UniterTrainer, folder: RunFolder, updates: int) -> Result:
    args = trainer.args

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
        trainer.run_id, trainer.inputs, trainer.when_trained = on_main(folder.run_id), folder.models, save
        trainer.require_resumable(state)
        on_savers(lambda: folder.begin(state, updates, provenance(trainer)))
        figures = trainer.train(resume_from_checkpoint=state).metrics
        result = {"output_dir": args.output_dir, "task": trainer.model.task, "steps": trainer.state.global_step}
        if trainer.keep_best:
            result["best_step"] = trainer.state.best_global_step
        result |= {name: figures[name] for name in ("train_loss", "train_runtime")}
        if trainer.final_dataset is not None:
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
