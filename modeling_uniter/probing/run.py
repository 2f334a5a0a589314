"""`uniter probe` as a function."""

import io
import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from PIL import ExifTags, Image
from transformers import TrainingArguments, set_seed

from ..data.digests import table_digest
from ..data.examples import Examples
from ..data.keys import missing_image_advice
from ..data.photos import PhotoReaders, open_photos
from ..processing.backbone import BackboneName
from ..processing.extractor_base import Extractor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json, sole_writer, write_json
from ..runtime.identity import digest
from ..runtime.processes import on_main
from ..training.inputs import as_tables
from ..training.output_folder import identity_of
from ..training.recipes import override
from .box_probes import AttributeProbe, ObjectProbe
from .dense_probes import InstanceProbe, PartProbe
from .features import cache_features, open_features
from .head_training import head_arguments, train_head
from .probe import Probe, Scores
from .report import RESULT, STUDY, save_samples, write_report

logger = logging.getLogger(__name__)

PROBES: dict[str, type[Probe]] = {kind.name: kind for kind in (ObjectProbe, AttributeProbe, InstanceProbe, PartProbe)}
OPTIONS = ("batch_size", "head_width", *(field.name for field in fields(TrainingArguments) if field.init))


def run_probe(
    probe: str,
    backbones: PathLike | Sequence[PathLike],
    *,
    images: Any,
    train: Any,
    output_dir: PathLike,
    validation: Any = None,
    train_split: str | None = None,
    validation_split: str | None = None,
    validation_fraction: float | None = None,
    columns: Mapping[str, str] | None = None,
    groups: PathLike | Mapping[str, Sequence[str]] | None = None,
    backbone_size: int = 224,
    recipe: str = "laptop",
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Scores]:
    """Train a probe's head on each frozen backbone, and return each one's scores.

    `output_dir` gets `report.json` and `report.html`, with every probe and backbone that has been run there. Calling
    it again goes on where it stopped.

    Args:
        probe: "objects", "attributes", "instances" or "parts".
        backbones: Each is `[untrained:]MODEL[:LAYER]`, as an extractor's `backbone` is.
        groups: For `attributes`, each group's name and members, or a JSON file of them.
        options: `batch_size`, `head_width` and the fields of `TrainingArguments`. They beat the recipe's.
    """
    if probe not in PROBES or recipe not in PROBES[probe].recipes:
        raise UserError(f"The probes are {', '.join(PROBES)}, and the recipes laptop and paper.")
    kind, folder = PROBES[probe], Path(output_dir) / probe
    plan = _plan(kind, recipe, options, groups)
    given = [backbones] if isinstance(backbones, str | os.PathLike) else backbones
    names = list(dict.fromkeys(str(name) for name in given))
    width = plan.pop("head_width", 0)
    args = head_arguments(plan, folder)
    extractors = [open_features(name, backbone_size, args.bf16, kind.of_boxes, str(args.device)) for name in names]

    with open_photos(images) as readers, ExitStack() as held:
        parts = [_read(kind, train, train_split, columns, "train", readers)]
        if (validation is None and validation_split is None) == (validation_fraction is None):
            raise UserError("Give either --validation (or --validation-split), or --validation-fraction.")
        if validation_fraction is None:
            parts.append(
                _read(
                    kind, train if validation is None else validation, validation_split, columns, "validation", readers
                )
            )
        else:
            parts = list(parts[0].split_by_photo(validation_fraction))
        task = kind(parts[0], parts[1], backbone_size, width, _read_groups(groups))
        photos = _named_photos(parts, readers)
        on_main(lambda: task.check({key: _upright_size(key, read) for key, read in photos.items()}))

        settings = plan | {"head_width": width, "backbone_size": backbone_size, "the groups": task.groups}
        settings["the tables"] = [table_digest(part.table.drop_columns(["row", "source"])) for part in parts]
        on_main(lambda: held.enter_context(sole_writer(Path(output_dir))))
        on_main(lambda: _begin(folder, task, identity_of(settings), overwrite))
        results = {}
        for name in names:
            results[name] = _probe_one(task, name, extractors.pop(0), photos, plan, folder)  # and let its weights go
            on_main(lambda: write_report(Path(output_dir), list(PROBES)))
    return results


def _plan(kind: type[Probe], recipe: str, options: Mapping[str, Any], groups: Any) -> dict[str, Any]:
    if unknown := sorted(set(options) - set(OPTIONS)):
        raise UserError(f"There is no option `{unknown[0]}`.")
    plan = override(kind.recipes[recipe], options)
    if ("head_width" in plan and kind.of_boxes) or (groups is not None and kind is not AttributeProbe):
        raise UserError("--head-width goes with `instances` and `parts`, and --groups with `attributes`.")
    if min(plan.get("batch_size", 1), plan.get("head_width", 1)) < 1 or plan.get("max_steps") == 0:
        raise UserError("--batch-size, --head-width and --max-steps must be at least 1.")
    return plan


def _read(kind: type[Probe], data: Any, split: str | None, columns: Any, role: str, readers: PhotoReaders) -> Examples:
    table = pa.concat_tables(table.read(kind.columns) for table in as_tables(data, split, columns, role))
    examples = Examples(kind.name, table).with_numbers_resolved(pa.array(list(readers), pa.string()))
    for photo, key in enumerate(examples.keys.to_pylist()):
        if key not in readers:
            where = examples.where(examples.first_row_of(photo))
            raise UserError(f"{where}: there is no photo '{key}'. {missing_image_advice(key, readers)}")
    return examples


def _read_groups(groups: Any) -> dict[str, list[str]]:
    content = read_json(groups) if isinstance(groups, str | os.PathLike) else groups or {}
    if not isinstance(content, Mapping) or not all(isinstance(part, list | tuple) for part in content.values()):
        raise UserError(f'{groups} must list the attributes of each group, as {{"color": ["red", "blue"]}} does.')
    return {str(name): list(map(str, members)) for name, members in content.items()}


def _named_photos(parts: Sequence[Examples], readers: PhotoReaders) -> PhotoReaders:
    train, validation = (set(part.keys.to_pylist()) for part in parts)
    if shared := len(train & validation):
        logger.warning("%d photos are in both tables, so the scores may reward remembering them.", shared)
    return {key: read for key, read in readers.items() if key in train or key in validation}


def _upright_size(key: str, read: Any) -> tuple[int, int]:
    try:
        with Image.open(io.BytesIO(read())) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if is_turned else image.size
    except Exception as error:  # Pillow raises many kinds of error on a damaged file
        raise UserError(f"The photo {key} cannot be read. Replace it, or remove its rows.") from error


def _begin(folder: Path, task: Probe, settings: dict[str, str], overwrite: bool) -> None:
    """One folder's backbones are compared, so all of them must have had the same data and options."""
    earlier = read_json(folder / STUDY)["settings"] if (folder / STUDY).exists() else settings
    if changed := [name for name in earlier | settings if earlier.get(name) != settings.get(name)]:
        if not overwrite and any(folder.glob(f"*/{RESULT}")):
            raise UserError(
                f"{folder} holds results that differ in {', '.join(changed)}. Choose another --output-dir, or replace "
                f"them with --overwrite, which keeps the features."
            )
        for result in folder.glob(f"*/{RESULT}"):
            result.unlink()
    sample = {
        role: {"rows": len(part), "photos": len(part.keys)}
        for role, part in (("train", task.train), ("validation", task.validation))
    }
    write_json(folder / STUDY, {"settings": settings, "classes": task.classes, "sample": sample})


def _probe_one(task: Probe, name: str, extractor: Extractor, photos: PhotoReaders, plan: Any, parent: Path) -> Scores:
    logger.info("Probing %s for %s.", name, task.name)
    folder = parent / f"{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-')[-60:]}-{digest(name)[:6]}"
    owner = folder if task.of_boxes else parent.with_name("patches") / folder.name  # both segmentation probes share it
    features = owner / f"features-{digest(extractor.settings, _file_times(extractor))[:8]}"
    store = cache_features(extractor, photos, task.boxes(), features)
    prints = store.fingerprints()
    run = digest(read_json(parent / STUDY)["settings"], features.name, [prints[key] for key in sorted(photos)])
    if (folder / RESULT).exists() and (earlier := read_json(folder / RESULT))["run"] == run:
        return earlier["scores"]
    args = head_arguments(plan, folder / f"head-{run[:8]}")
    set_seed(args.seed)
    rows = task.dataset(task.train, store)
    train_head(head := task.head(rows), rows, args)

    def finish() -> Scores:
        with torch.no_grad():
            scores, samples = task.score(head, task.dataset(task.validation, store))
        save_samples(samples, photos, folder)
        write_json(folder / RESULT, {"backbone": name, "run": run, "scores": scores, "samples": list(samples)})
        for stale in set(folder.glob("head-*")) - {Path(args.output_dir)}:
            shutil.rmtree(stale)
        return scores

    return on_main(finish)


def _file_times(extractor: Extractor) -> list[int]:
    """A local model has no revision to show that it was trained again."""
    model = Path(BackboneName.parse(extractor.settings.get("backbone", "")).model)
    files = [model, *model.glob("*.*")] if model.is_absolute() else []
    return sorted(file.stat().st_mtime_ns for file in files if file.is_file())
