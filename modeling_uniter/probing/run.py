"""`uniter probe` as a function."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from pydantic import PositiveInt
from tqdm.auto import tqdm
from transformers import TrainingArguments, set_seed

from ..data.digests import table_digest
from ..data.photos import PhotoReaders
from ..data.splits import SplitPlan
from ..data.table_photos import Photos, without_photos
from ..data.tables import TableSource
from ..data.text_files import json_document
from ..processing.extractor_base import Extractor
from ..processing.photo import Size, read_photo
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike, json_text, sole_writer
from ..runtime.identity import digest
from ..runtime.options import Options, one_of, typed, typed_options
from ..runtime.processes import on_main
from ..training.recipes import ARGUMENT_TYPES, checked_options, override
from ..training.run_identity import options_identity
from .box_probes import AttributeProbe, ObjectProbe
from .dense_probes import InstanceProbe, PartProbe
from .features import cache_features, open_features
from .folder import PAGE, PHOTOS, REPORT, RESULT, STUDY, ProbeFolder, Result, Study, backbone_folder
from .head_training import ARGUMENTS, head_arguments, train_head
from .probe import Probe, Scores
from .report import save_samples, write_report

logger = logging.getLogger(__name__)

PROBES: dict[str, type[Probe]] = {kind.name: kind for kind in (ObjectProbe, AttributeProbe, InstanceProbe, PartProbe)}
OPTIONS = {name: ARGUMENT_TYPES[name] for name in ARGUMENTS} | {"batch_size": PositiveInt, "head_width": PositiveInt}


def run_probe(
    probe: str,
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
    overwrite: bool = False,
    **options: object,
) -> dict[str, Scores]:
    """Train a probe's head on each frozen backbone, and return each one's scores. Calling it again resumes.

    Args:
        probe: "objects", "attributes", "instances" or "parts".
        backbones: Each is `[untrained:]MODEL[:LAYER]`, as an extractor's `backbone` is.
        train, validation, train_split, validation_split, validation_fraction, allow_overlap: As for `train_model`.
        output_dir: It gets `report.json` and `report.html`, with every probe and backbone that has been run there.
        images: Folders or archives of photos.
        columns, encoding, list_separator: How to read the tables, as for `load_examples`.
        groups: For `attributes`, each group's name and members, or a JSON file of them.
        backbone_size: The side of the square that backbones see.
        recipe: "laptop" or "paper".
        overwrite: Replace the probe's results that had other data or options.
        options: `batch_size`, `head_width` and fields of `TrainingArguments`. They beat the recipe's.
    """
    probe = typed("The probe", probe, one_of(*PROBES))
    kind = PROBES[probe]
    plan = _plan(kind, recipe, options)
    if ("head_width" in plan and kind.of_boxes) or (groups is not None and kind is not AttributeProbe):
        raise UserError("--head-width goes with `instances` and `parts`, and --groups with `attributes`.")
    if isinstance(groups, str | os.PathLike):
        groups = json_document(groups, encoding)
    members = typed("The groups, each a list of attributes,", groups or {}, dict[str, list[str]])
    size, overwrite = typed("backbone_size", backbone_size, PositiveInt), typed("overwrite", overwrite, bool)
    width = plan.pop("head_width", 0)
    args = head_arguments(plan)
    names = list(map(str, [backbones] if isinstance(backbones, str | os.PathLike) else backbones))
    extractors = {name: open_features(name, size, args.bf16, kind.of_boxes, str(args.device)) for name in names}

    folder = ProbeFolder(output_dir, PROBES)
    on_main(folder.adopt_unrecorded)
    results = [f"{probe}/{backbone_folder(name)}/{RESULT}" for name in names]
    on_main(lambda: folder.require_free([REPORT, PAGE, f"{probe}/{STUDY}", *results]))
    released = not overwrite and folder.is_of_format_1(probe)
    splits = SplitPlan.of(
        train,
        validation,
        train_split=train_split,
        validation_split=validation_split,
        validation_fraction=validation_fraction,
        allow_overlap=allow_overlap,
        released=released and validation_fraction is not None,
        columns=columns,
        encoding=encoding,
        list_separator=list_separator,
    )
    with splits.open_photos(probe, kind.columns, images) as (*parts, named), ExitStack() as held:
        sizes, contents = on_main(lambda: _survey(named))
        photos = {key: named[key] for key in sizes}
        training, held_out = (without_photos(part, named.keys() - sizes) for part in parts)
        task = kind(training, held_out, size, width, members)
        on_main(lambda: task.check(sizes))
        study = _study(task, plan if released else plan | {PHOTOS: contents})
        on_main(lambda: held.enter_context(sole_writer(folder.path)))
        on_main(lambda: folder.begin(probe, study, overwrite))
        scores = {}
        for name in list(extractors):
            scores[name] = _probe_one(task, name, extractors.pop(name), photos, args, folder)  # and let its weights go
            on_main(lambda: write_report(folder))
    return scores


def _plan(kind: type[Probe], recipe: str, options: Mapping[str, object]) -> Options:
    width = typed_options(options, OPTIONS, "probe").get("head_width")
    arguments = checked_options({name: options[name] for name in options if name != "head_width"}, "probe")
    return override(kind.recipes[typed("recipe", recipe, one_of(*kind.recipes))], arguments | {"head_width": width})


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
    task: Probe, name: str, extractor: Extractor, photos: PhotoReaders, args: TrainingArguments, folder: ProbeFolder
) -> Scores:
    logger.info("Probing %s for %s.", name, task.name)
    own = folder.path / task.name / backbone_folder(name)
    cache = own if task.of_boxes else folder.path / "patches" / own.name  # both segmentation probes share it
    store = cache_features(extractor, photos, task.boxes(), cache)
    prints = store.fingerprints()
    run = digest(folder.study(task.name)["settings"], store.path.name, [prints[key] for key in sorted(photos)])
    if (earlier := on_main(lambda: folder.results(task.name).get(own))) and earlier["run"] == run:
        return earlier["scores"]
    set_seed(args.seed)
    rows = task.dataset(task.train, store)
    train_head(head := task.head(rows), rows, args, on_main(lambda: folder.head_states(own, run)))

    def finish() -> Scores:
        with torch.no_grad():
            scores, samples = task.score(head, task.dataset(task.validation, store))
        with folder.draft() as draft:
            (drafted := draft / task.name / own.name).mkdir(parents=True)
            save_samples(samples, photos, drafted)
            result = Result(backbone=name, run=run, scores=scores, samples=list(samples))
            (drafted / RESULT).write_text(json_text(result), "utf-8")
            folder.install(draft, last=f"{task.name}/{own.name}/{RESULT}")
        return scores

    return on_main(finish)
