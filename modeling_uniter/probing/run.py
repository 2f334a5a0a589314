"""`uniter probe` as a function: each backbone's features, computed once, and a head trained on them."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import PositiveInt
from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed

from ..checkpoints.loading import read_checkpoint
from ..data.digests import table_digest
from ..data.extraction import GivenBoxes, fill_store
from ..data.photos import PhotoReaders
from ..data.splits import SplitPlan
from ..data.store import RegionStore
from ..data.table_files import json_document
from ..data.table_photos import Photos, without_photos
from ..data.tables import TableSource
from ..model.modeling_uniter import UniterModel
from ..processing.backbone import Backbone, BackboneExtractor, model_type, pick_layer, unit_scale
from ..processing.extractor_base import Extractor, grid_boxes, without_places
from ..processing.model_names import BackboneName
from ..processing.photo import Size, read_photo
from ..processing.regions import Regions
from ..runtime.errors import MISTAKES, UserError, refusals_as_mistakes
from ..runtime.files import OwnedFolder, PathLike, digest, json_text, sole_writer
from ..runtime.options import Options, one_of, typed, typed_options
from ..runtime.processes import gather, is_main, on_main, rank_and_count
from ..tasks.running import forward
from ..training.arguments import ARGUMENT_TYPES, UniterTrainingArguments, checked_options, override
from ..training.reporting import checked_seeds, over_seeds
from ..training.run_folder import (
    install_state,
    latest_state,
    options_identity,
    rotate_states,
    saving_before_a_stop,
    shared_draft,
)
from .probe import AttributeProbe, ObjectProbe, Probe, Scores
from .report import (
    PAGE,
    PHOTOS,
    PLOT,
    REPORT,
    RESULT,
    STUDY,
    TABLES,
    ProbeFolder,
    Result,
    Study,
    backbone_folder,
    save_samples,
    write_report,
)
from .segmentation import INSTANCE_HEADS, LIGHT, InstanceProbe, PartProbe

logger = logging.getLogger(__name__)

PROBES: dict[str, type[Probe]] = {kind.name: kind for kind in (ObjectProbe, AttributeProbe, InstanceProbe, PartProbe)}
SHAPE = {"head_width": PositiveInt, "head": one_of(*INSTANCE_HEADS)}
SGD_MOMENTUM = 0.9  # Segmenter's, with Nesterov's rule
_STOCK = {field.name: field.default for field in fields(TrainingArguments) if field.init}
_DEFAULTS: Options = {name: _STOCK[name] for name in ("adam_beta2", "adam_epsilon", "weight_decay")}
_DEFAULTS |= {"save_steps": 0.25, "save_total_limit": 2, "logging_steps": 0.1, "logging_nan_inf_filter": False}
# A head is no Transformers model, takes its own loss, and is scored once, so these would do nothing or fail.
_FOREIGN = ("label_smoothing", "neftune", "gradient_checkpointing", "eval_", "load_best", "metric_for", "push_to")
OPTIONS = {name: ARGUMENT_TYPES[name] for name in _STOCK if not name.startswith((*_FOREIGN, "hub_", "resume_from"))}
OPTIONS |= {"batch_size": PositiveInt} | SHAPE


@dataclass
class PatchFeatures(BackboneExtractor):
    """Every patch as a region or, given boxes, what `detr` and `grid` would give for them."""

    name = "patches"
    bf16: bool = False

    @cached_property
    def backbone_model(self) -> Backbone:
        backbone = super().backbone_model
        for layer in backbone.model.modules() if self.bf16 else []:  # or autocast would convert them for every photo
            if isinstance(layer, torch.nn.Linear):
                layer.bfloat16()
        return backbone

    def __call__(self, photo: object, boxes: object = None) -> Regions:
        with torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.bf16):
            return super().__call__(photo, boxes)

    def find(self, image: Image.Image) -> Regions:
        grid, _ = self.backbone_model(image)
        return Regions(unit_scale(grid.flatten(0, 1)), grid_boxes(image.size, len(grid)), image.size)


@dataclass
class UniterFeatures(Extractor):
    """The states that UNITER gives a photo's boxes, seen together beside an empty text."""

    name = "uniter"
    checkpoint: str = ""

    def __post_init__(self) -> None:
        self.parsed = BackboneName.parse(self.checkpoint)
        self.start = read_checkpoint(self.parsed.model)
        if self.start.processor.extractor is None:
            raise UserError(f"{self.checkpoint} records no extractor, so it cannot be given photos.")

    @cached_property
    def settings(self) -> dict[str, object]:
        """The weights by their content, wherever they lie."""
        return {"name": self.name, "checkpoint": self.parsed.at(self.start.digest())}

    @cached_property
    def encoder(self) -> UniterModel:
        if not self.parsed.untrained:
            return self.start.whole().base_model.eval().to(self.device)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return UniterModel(self.start.config).eval().to(self.device)

    def load(self, detect: bool) -> None:
        _ = self.encoder
        self.start.processor.get_extractor(self.device).load(detect=False)

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        processor = self.start.processor
        inputs = processor(text="", regions=processor.get_extractor(self.device)(image, boxes))
        layers = forward(self.encoder, dict(inputs) | {"output_hidden_states": True}).hidden_states
        states = pick_layer(layers, -1 if self.parsed.layer is None else self.parsed.layer)
        return Regions(unit_scale(states[0, -len(boxes) :].cpu()), boxes, image.size)


def open_features(backbone: str, size: int, bf16: bool, of_boxes: bool, device: str) -> Extractor:
    model = BackboneName.parse(backbone).model
    extractor = PatchFeatures(backbone, backbone_size=size, bf16=bf16, device=device)
    if model_type(model, extractor.backbone_revision) != "uniter":
        return extractor
    if not of_boxes:
        raise UserError(f"{model} is a UNITER checkpoint, which has no patches. It takes `objects` and `attributes`.")
    return UniterFeatures(extractor.backbone, device=device)


def cache_features(
    extractor: Extractor, photos: PhotoReaders, boxes: Mapping[str, GivenBoxes] | None, folder: Path
) -> RegionStore:
    store = folder / f"features-{digest(without_places(extractor.settings), [])[:8]}"  # as format 1 named a Hub model's
    if skipped := fill_store(photos.items(), len(photos), store, extractor, boxes, shared=True).skipped:
        raise UserError(f"These photos could be read at the start, and now cannot: {', '.join(skipped):.300}.")
    return RegionStore(store)


def run_probe(
    probe: str | Sequence[str],
    backbones: PathLike | Sequence[PathLike],
    *,
    train: TableSource,
    output_dir: PathLike,
    images: Photos | None = None,
    validation: TableSource | None = None,
    train_split: str | None = None,
    validation_split: str | None = None,
    validation_fraction: float | None = None,
    allow_overlap: bool = False,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    list_separator: str | None = None,
    groups: PathLike | Mapping[str, Sequence[str]] | None = None,
    backbone_size: int = 224,
    recipe: str = "laptop",
    seeds: Sequence[int] | None = None,
    overwrite: bool = False,
    **options: object,
) -> dict[str, Any]:
    """Train a probe's head on each frozen backbone, and return each one's scores. Calling it again resumes.

    Args:
        probe: "objects", "attributes", "instances" or "parts". With a list of several, the scores come under each
            one's name, and an item "PROBE=PATH" in `train`, `validation` or `images` is for that probe alone.
        backbones: Each is `[untrained:]MODEL[:LAYER]`, as an extractor's `backbone` is.
        train, validation, train_split, validation_split, validation_fraction, allow_overlap: As for `train_model`.
        output_dir: It gets `report` as `.json`, `.html`, `.csv`, `.tex` and `.png`, with all that has been run there.
        images: Folders or archives of photos.
        columns, encoding, list_separator: How to read the tables, as for `load_examples`.
        groups: For `attributes`, each group's name and members, or a JSON file of them.
        backbone_size: The side of the square that backbones see.
        recipe: "laptop" or "paper".
        seeds: Train each head once with each. The result has each one's scores under `seeds`, and their `mean` and
            `std`.
        overwrite: Replace the probe's results that had other data or options.
        options: `batch_size`, `head`, `head_width` and fields of `TrainingArguments`. They beat the recipe's.
    """
    probes = [typed("The probe", name, one_of(*PROBES)) for name in ([probe] if isinstance(probe, str) else probe)]
    plans = {name: _plan(PROBES[name], recipe, options) for name in probes}
    is_used = {"head_width": not all(PROBES[name].of_boxes for name in plans), "head": InstanceProbe.name in plans}
    if any(options.get(name) and not is_used[name] for name in is_used) or (
        groups is not None and "attributes" not in plans
    ):
        raise UserError(
            "--head-width goes with `instances` and `parts`, --head with `instances`, and --groups with `attributes`."
        )
    if isinstance(groups, str | os.PathLike):
        groups = json_document(groups, encoding)
    members = typed("The groups, each a list of attributes,", groups or {}, dict[str, list[str]])
    names = list(map(str, [backbones] if isinstance(backbones, str | os.PathLike) else backbones))
    numbers: list[int | None] = [None] if seeds is None else [*checked_seeds(seeds, options)]
    folder = ProbeFolder(output_dir, PROBES)
    run = _Run(
        folder, names, numbers, typed("backbone_size", backbone_size, PositiveInt), typed("overwrite", overwrite, bool)
    )
    splits = {
        name: SplitPlan.of(
            _own(train, name),
            _own(validation, name),
            train_split=train_split,
            validation_split=validation_split,
            validation_fraction=validation_fraction,
            allow_overlap=allow_overlap,
            columns=columns,
            encoding=encoding,
            list_separator=list_separator,
        )
        for name in plans
    }
    for name, plan in plans.items():  # a mistake must not wait for the probes before it
        run.extractors(PROBES[name], plan)
    on_main(folder.adopt_unrecorded)
    found = {
        name: run.probe(PROBES[name], plan, splits[name], _own(images, name), members if name == "attributes" else {})
        for name, plan in plans.items()
    }
    results = {
        seed: {name: found[name][seed] for name in found} if len(found) > 1 else found[probes[0]][seed]
        for seed in numbers
    }
    return dict(results[None]) if seeds is None else over_seeds({seed or 0: its for seed, its in results.items()})


def _own(given: Any, probe: str) -> Any:
    """The paths that are marked as this probe's or, if there are none, those that are not marked."""
    paths = [given] if isinstance(given, str) else given if isinstance(given, list | tuple) else []
    marks = [path.partition("=")[0] if isinstance(path, str) and "=" in path else None for path in paths]
    if PROBES.keys().isdisjoint(marks):
        return given
    own = [path.partition("=")[2] for path, mark in zip(paths, marks, strict=True) if mark == probe]
    return own or [path for path, mark in zip(paths, marks, strict=True) if mark not in PROBES] or None


def _plan(kind: type[Probe], recipe: str, options: Mapping[str, object]) -> Options:
    shape = {name: value for name, value in typed_options(options, OPTIONS, "probe").items() if name in SHAPE}
    arguments = checked_options({name: options[name] for name in options if name not in SHAPE}, "probe")
    plan = override(kind.recipes[typed("recipe", recipe, one_of(*kind.recipes))], arguments | shape)
    unused = SHAPE if kind.of_boxes else () if plan.get("head") == LIGHT and kind is InstanceProbe else ("head",)
    return {name: value for name, value in plan.items() if name not in unused}


@dataclass
class _Run:
    """What a command's probes share. A seed of None is that of the options."""

    folder: ProbeFolder
    backbones: list[str]
    seeds: list[int | None]
    size: int
    overwrite: bool

    def extractors(self, kind: type[Probe], plan: Options) -> dict[str, Extractor]:
        args = head_arguments(plan, None)
        return {
            name: open_features(name, self.size, args.bf16, kind.of_boxes, str(args.device)) for name in self.backbones
        }

    def probe(
        self,
        kind: type[Probe],
        plan: Options,
        splits: SplitPlan,
        images: Photos | None,
        groups: Mapping[str, Sequence[str]],
    ) -> dict[int | None, dict[str, Scores]]:
        folder, probe, extractors = self.folder, kind.name, self.extractors(kind, plan)
        results = [f"{probe}/{_folder_name(name, seed)}/{RESULT}" for name in extractors for seed in self.seeds]
        on_main(lambda: folder.require_free([REPORT, PAGE, *TABLES, PLOT, f"{probe}/{STUDY}", *results]))
        with splits.open_photos(probe, kind.columns, images) as (*parts, named), ExitStack() as held:
            sizes, contents = on_main(lambda: _survey(named))
            photos = {key: named[key] for key in sizes}
            training, held_out = (without_photos(part, named.keys() - sizes) for part in parts)
            task = kind(training, held_out, self.size, plan.get("head_width", 0), groups, plan.get("head"))
            on_main(lambda: task.check(sizes))
            study = _study(task, plan | {PHOTOS: contents})
            on_main(lambda: held.enter_context(sole_writer(folder.path)))
            on_main(lambda: folder.begin(probe, study, self.overwrite))
            scores: dict[int | None, dict[str, Scores]] = {seed: {} for seed in self.seeds}
            for name in list(extractors):
                logger.info("Probing %s for %s.", name, probe)
                # Both segmentation probes share their features.
                cache = folder.path / (probe if kind.of_boxes else "patches") / backbone_folder(name)
                store = cache_features(extractors.pop(name), photos, task.boxes(), cache)  # and its weights go
                for seed in self.seeds:
                    scores[seed][name] = _probe_one(task, name, seed, store, photos, head_arguments(plan, seed), folder)
                on_main(lambda: write_report(folder))
        return scores


def _folder_name(backbone: str, seed: int | None) -> str:
    return backbone_folder(backbone) + ("" if seed is None else f"-seed-{seed}")


def _survey(photos: PhotoReaders) -> tuple[dict[str, Size], str]:
    """The sizes of the photos that can be read, so that every backbone gets the same ones, and a digest of them."""
    sizes, contents = {}, []
    for key, read in tqdm(photos.items(), "Checking photos", leave=False, delay=3):
        try:
            sizes[key] = read_photo(content := read(), key).size
            contents.append((key, digest(content)))
        except MISTAKES as error:
            logger.warning("%s Its rows are left out.", error)
    return sizes, digest(sorted(contents))


def _study(task: Probe, settings: Mapping[str, object]) -> Study:
    parts = {"train": task.train, "validation": task.validation}
    tables = [table_digest(part.table.drop_columns(["row", "source"])) for part in parts.values()]
    shape = {"head_width": task.head_width, "backbone_size": task.backbone_size, "the groups": task.groups}
    sample = {role: {"rows": len(part), "photos": len(part.keys)} for role, part in parts.items()}
    return Study(
        settings=options_identity({**settings, **shape, "the tables": tables}), classes=task.classes, sample=sample
    )


def _probe_one(
    task: Probe,
    name: str,
    seed: int | None,
    store: RegionStore,
    photos: PhotoReaders,
    args: TrainingArguments,
    folder: ProbeFolder,
) -> Scores:
    own = folder.path / task.name / _folder_name(name, seed)
    prints = store.fingerprints()
    run = digest(folder.study(task.name)["settings"], store.path.name, [prints[key] for key in sorted(photos)])
    if (earlier := on_main(lambda: folder.results(task.name).get(own))) and earlier["run"] == run:
        return earlier["scores"]
    set_seed(args.seed)
    rows = task.dataset(task.train, store)
    _train_head(head := task.head(rows), rows, args, on_main(lambda: folder.head_states(own, run)))

    def finish() -> Scores:
        with torch.no_grad():
            scores, samples = task.score(head, task.dataset(task.validation, store))
        with folder.draft() as draft:
            (drafted := draft / task.name / own.name).mkdir(parents=True)
            save_samples(samples, photos, drafted)
            result = Result(backbone=name, run=run, scores=scores, samples=list(samples))
            (drafted / RESULT).write_text(json_text(result | ({} if seed is None else {"seed": seed})), "utf-8")
            folder.install(draft, last=f"{task.name}/{own.name}/{RESULT}")
        return scores

    return on_main(finish)


def head_arguments(plan: Options, seed: int | None) -> TrainingArguments:
    options = override({name: value for name, value in plan.items() if name not in SHAPE}, {"seed": seed})
    options["remove_unused_columns"] = False
    with refusals_as_mistakes("The training arguments"):
        args = UniterTrainingArguments(**(_DEFAULTS | options))
    if args.batch_size:
        args.per_device_train_batch_size = math.ceil(args.batch_size / rank_and_count()[1])
    return args


class _Watch(TrainerCallback):
    """Moves each state out of the draft that Trainer saves in, and ends a run that diverges."""

    def __init__(self, states: OwnedFolder) -> None:
        self.states = states

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        gather(None)  # every process has now written its part
        on_main(lambda: install_state(self.states, Path(args.output_dir, f"checkpoint-{state.global_step}"), {}))
        on_main(lambda: rotate_states(self.states, args.save_total_limit, state.global_step, None))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        if not math.isfinite(loss := logs.get("loss", logs.get("train_loss", 0.0))):
            raise UserError(f"The head's loss is {loss} by update {state.global_step}. Lower --learning-rate.")


def _as_batched(batch: object) -> object:
    return batch


def _train_head(head: torch.nn.Module, dataset: object, args: TrainingArguments, states: OwnedFolder) -> None:
    sgd = (torch.optim.SGD, {"lr": args.learning_rate, "momentum": SGD_MOMENTUM, "nesterov": True})
    state = on_main(lambda: latest_state(states.path))
    with shared_draft(states, saves=is_main()) as draft:
        args.output_dir, optimizer = str(draft), sgd if args.optim == "sgd" else None
        trainer = Trainer(
            head, args, _as_batched, dataset, callbacks=[_Watch(states)], optimizer_cls_and_kwargs=optimizer
        )
        with saving_before_a_stop(trainer):
            trainer.train(resume_from_checkpoint=state and str(state))
    trainer.accelerator.unwrap_model(head, keep_fp32_wrapper=False).eval()
