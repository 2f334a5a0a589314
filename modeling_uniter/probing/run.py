"""`uniter probe`: each backbone's features, computed once, a head trained on them, and drawn scenes to try it on."""

import json
import logging
import math
import os
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from pydantic import Field, PositiveInt
from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed

from ..checkpoints.loading import read_checkpoint
from ..data.extraction import fill_store
from ..data.photos import PhotoReaders
from ..data.splits import SplitPlan
from ..data.store import RegionStore
from ..data.table_files import json_document
from ..data.table_photos import Photos, without_photos
from ..data.tables import TableSource
from ..model.modeling_uniter import UniterModel
from ..processing.backbone import Backbone, BackboneExtractor, pick_layer, unit_scale
from ..processing.extractor_base import Extractor, without_places
from ..processing.model_names import BackboneName, model_type
from ..processing.photo import Size, read_photo
from ..processing.regions import Regions, grid_boxes
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import OwnedFolder, PathLike, digest, json_text, sole_writer
from ..runtime.options import Options, one_of, typed, typed_options
from ..runtime.processes import gather, is_main, on_main, rank_and_count
from ..sentences.scenes import COLOURS, FORMS, VALIDATION_SHARE
from ..tasks.running import forward
from ..training.arguments import ARGUMENT_TYPES, UniterTrainingArguments, checked_options, override
from ..training.reporting import checked_seeds, over_seeds
from ..training.run_folder import install_state, latest_state, rotate_states, saving_before_a_stop, shared_draft
from .probe import AttributeProbe, BoxProbe, Groups, ObjectProbe, Probe, Scores
from .report import ProbeFolder, Result, backbone_folder, write_report
from .segmentation import INSTANCE_HEADS, MASK_RCNN, InstanceProbe, PartProbe

logger = logging.getLogger(__name__)

PROBES: dict[str, type[Probe]] = {kind.name: kind for kind in (ObjectProbe, AttributeProbe, InstanceProbe, PartProbe)}
SHAPE = {"head_width": PositiveInt, "head": one_of(*INSTANCE_HEADS)}
CELL = 64  # of drawn scenes, in pixels
SIZES = {"small": (28, 36), "large": (50, 60)}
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


def open_features(backbone: str, size: int, kind: type[Probe], args: TrainingArguments) -> Extractor:
    model = BackboneName.parse(backbone).model
    extractor = PatchFeatures(backbone, backbone_size=size, bf16=args.bf16, device=str(args.device))
    if model_type(model, extractor.backbone_revision) != "uniter":
        return extractor
    if not issubclass(kind, BoxProbe):
        raise UserError(f"{model} is a UNITER checkpoint, which has no patches. It takes `objects` and `attributes`.")
    return UniterFeatures(extractor.backbone, device=extractor.device)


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
    groups: PathLike | Groups | None = None,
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
    named = [probe] if isinstance(probe, str) else probe
    kinds = [PROBES[typed("The probe", name, one_of(*PROBES))] for name in named]
    plans = {kind: _plan(kind, recipe, options) for kind in kinds}
    for option, value in {"groups": groups, **{name: options.get(name) for name in SHAPE}}.items():
        if value is not None and not any(option in kind.takes for kind in kinds):
            takers = " and ".join(f"`{kind.name}`" for kind in PROBES.values() if option in kind.takes)
            raise UserError(f"--{option.replace('_', '-')} goes with {takers}.")
    if isinstance(groups, str | os.PathLike):
        groups = json_document(groups, encoding)
    members = typed("The groups, each a list of attributes,", groups or {}, dict[str, list[str]])
    names = list(map(str, [backbones] if isinstance(backbones, str | os.PathLike) else backbones))
    numbers: list[int | None] = [None] if seeds is None else [*checked_seeds(seeds, options)]  # None: the options'
    size, overwrite = typed("backbone_size", backbone_size, PositiveInt), typed("overwrite", overwrite, bool)
    folder, runs = ProbeFolder(output_dir, PROBES), {}
    for kind, plan in plans.items():  # a mistake must not wait for the probes before it
        splits = SplitPlan.of(
            _own(train, kind.name),
            _own(validation, kind.name),
            train_split=train_split,
            validation_split=validation_split,
            validation_fraction=validation_fraction,
            allow_overlap=allow_overlap,
            columns=columns,
            encoding=encoding,
            list_separator=list_separator,
        )
        extractors = {name: open_features(name, size, kind, head_arguments(plan, None)) for name in names}
        runs[kind.name] = _Run(kind, plan, splits, extractors, folder)
    on_main(folder.adopt_unrecorded)
    on_main(lambda: folder.require_room(list(runs), names, numbers))
    found = {name: runs.pop(name).scores(_own(images, name), members, size, numbers, overwrite) for name in list(runs)}
    results = {
        seed or 0: {name: found[name][seed] for name in found} if len(found) > 1 else found[kinds[0].name][seed]
        for seed in numbers
    }
    return results[0] if seeds is None else over_seeds(results)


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
    if plan.get("head") == MASK_RCNN:  # stored studies know it by the lack of a `head`
        del plan["head"]
    return {name: value for name, value in plan.items() if name not in SHAPE or name in kind.takes}


@dataclass
class _Run:
    """One probe of a command, on each backbone."""

    kind: type[Probe]
    plan: Options
    splits: SplitPlan
    extractors: dict[str, Extractor]
    folder: ProbeFolder

    def scores(
        self, images: Photos | None, groups: Groups, size: int, seeds: list[int | None], overwrite: bool
    ) -> dict[int | None, dict[str, Any]]:
        kind, plan, folder = self.kind, self.plan, self.folder
        with self.splits.open_photos(kind.name, kind.columns, images) as (*parts, named), ExitStack() as held:
            sizes, contents = on_main(lambda: _survey(named))
            self.photos = {key: named[key] for key in sizes}
            train, validation = (without_photos(part, named.keys() - sizes) for part in parts)
            groups = groups if "groups" in kind.takes else {}
            self.task = kind(train, validation, size, plan.get("head_width", 0), groups, plan.get("head"))
            on_main(lambda: self.task.check(sizes))
            on_main(lambda: held.enter_context(sole_writer(folder.path)))
            on_main(lambda: folder.begin(self.task, plan, contents, overwrite))
            scores: dict[int | None, dict[str, Any]] = {seed: {} for seed in seeds}
            for backbone in list(self.extractors):
                logger.info("Probing %s for %s.", backbone, kind.name)
                store = self._features(backbone)
                for seed in seeds:
                    scores[seed][backbone] = self._score_head(backbone, seed, store)
                on_main(lambda: write_report(folder))
        return scores

    def _features(self, backbone: str) -> RegionStore:
        """Both segmentation probes share theirs."""
        extractor, task = self.extractors.pop(backbone), self.task  # so that its weights go afterwards
        owner, boxes = (task.name, task.boxes()) if isinstance(task, BoxProbe) else ("patches", None)
        name = f"features-{digest(without_places(extractor.settings), [])[:8]}"  # as format 1 named a Hub model's
        store = self.folder.path / owner / backbone_folder(backbone) / name
        if skipped := fill_store(self.photos.items(), len(self.photos), store, extractor, boxes, shared=True).skipped:
            raise UserError(f"These photos could be read at the start, and now cannot: {', '.join(skipped):.300}.")
        return RegionStore(store)

    def _score_head(self, backbone: str, seed: int | None, store: RegionStore) -> Scores:
        probe, folder, prints = self.kind.name, self.folder, store.fingerprints()
        own = folder.path / probe / backbone_folder(backbone, seed)
        run = digest(folder.study(probe)["settings"], store.path.name, [prints[key] for key in sorted(self.photos)])
        if (earlier := on_main(lambda: folder.results(probe).get(own))) and earlier["run"] == run:
            return earlier["scores"]
        args = head_arguments(self.plan, seed)
        set_seed(args.seed)
        head, rows = self.task.start(store)
        _train_head(head, rows, args, on_main(lambda: folder.head_states(own, run)))

        @torch.no_grad()
        def finish() -> Scores:
            scores, samples = self.task.score(head, store)
            result = Result(backbone=backbone, run=run, scores=scores, samples=list(samples))
            folder.save(own, result | ({} if seed is None else {"seed": seed}), samples, self.photos)
            return scores

        return on_main(finish)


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


def head_arguments(plan: Options, seed: int | None) -> TrainingArguments:
    options = override({name: value for name, value in plan.items() if name not in SHAPE}, {"seed": seed})
    options["remove_unused_columns"] = False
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


def _train_head(head: torch.nn.Module, rows: Any, args: TrainingArguments, states: OwnedFolder) -> None:
    sgd = (torch.optim.SGD, {"lr": args.learning_rate, "momentum": SGD_MOMENTUM, "nesterov": True})
    state = on_main(lambda: latest_state(states.path))
    with shared_draft(states, saves=is_main()) as draft:
        args.output_dir, optimizer = str(draft), sgd if args.optim == "sgd" else None
        trainer = Trainer(
            head, args, rows.batch, range(len(rows)), callbacks=[_Watch(states)], optimizer_cls_and_kwargs=optimizer
        )
        with saving_before_a_stop(trainer):
            trainer.train(resume_from_checkpoint=state and str(state))
    trainer.accelerator.unwrap_model(head, keep_fp32_wrapper=False).eval()


def draw_probe_scenes(output_dir: PathLike, count: int = 200, seed: int = 0) -> Path:
    """Write `photos/`, `groups.json`, and `PROBE.jsonl` for each probe with a `split` column of train and validation.

    A scene has one to three shapes. Each has a name, a colour and a size, and two parts: a top and a darker bottom.

    Args:
        output_dir: The folder to write to.
        count: How many scenes to draw, at least 10.
        seed: Another seed gives other scenes.
    """
    folder = OwnedFolder(output_dir, "probe scenes")
    with folder.draft() as draft:
        _draw(draft, typed("count", count, Annotated[int, Field(ge=10)]), random.Random(seed))
        folder.install(draft, stale=folder.recorded_files())
    return folder.path


def _draw(folder: Path, count: int, rng: random.Random) -> None:
    (folder / "photos").mkdir()
    tables: dict[str, list[object]] = defaultdict(list)
    for index in range(count):
        pixels = np.zeros((2 * CELL, 2 * CELL, 3), np.uint8)
        photo = {"image": f"{index:05d}.png", "split": "validation" if index < count * VALIDATION_SHARE else "train"}
        for cell in rng.sample(range(4), rng.randint(1, 3)):
            form, colour, size = (rng.choice(list(kinds)) for kinds in (FORMS, COLOURS, SIZES))
            side = rng.randint(*SIZES[size])
            x, y = (corner * CELL + rng.randint(0, CELL - side) for corner in divmod(cell, 2))
            mask, located = _shape(form, x, y, side), photo | {"box": [x, y, x + side, y + side]}
            is_top = np.arange(2 * CELL)[:, None] < y + side / 2
            for part, area, light in (("top", mask & is_top, 1), ("bottom", mask & ~is_top, 0.6)):
                pixels[area] = np.multiply(COLOURS[colour], light)
                tables["parts"].append(photo | {"label": f"{form} {part}", "mask": _runs(area)})
            tables["objects"].append(located | {"label": form})
            tables["instances"].append(located | {"label": form, "mask": _runs(mask)})
            wrong = [*rng.sample([other for other in COLOURS if other != colour], 3), *(set(SIZES) - {size})]
            tables["attributes"].append(located | {"positive_attributes": [colour, size], "negative_attributes": wrong})
        Image.fromarray(pixels).save(folder / "photos" / photo["image"])
    for probe, rows in tables.items():
        (folder / f"{probe}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8", newline="")
    (folder / "groups.json").write_text(json_text({"color": list(COLOURS), "size": list(SIZES)}), "utf-8", newline="")


def _shape(form: str, x: int, y: int, side: int) -> np.ndarray:
    image = Image.new("1", (2 * CELL, 2 * CELL))
    canvas, right, bottom = ImageDraw.Draw(image), x + side - 1, y + side - 1
    if form == "triangle":
        canvas.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], 1)
    else:
        (canvas.ellipse if form == "circle" else canvas.rectangle)((x, y, right, bottom), 1)
    return np.array(image, np.uint8) > 0


def _runs(mask: np.ndarray) -> dict[str, list[int]]:
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}
