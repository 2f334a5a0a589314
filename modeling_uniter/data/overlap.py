"""The contamination filter: removing evaluation photos from a pre-training table."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..runtime.errors import UserError
from ..runtime.files import PathLike, replacing, require_other_file
from .columns import as_list, parse_image, parse_text
from .examples import missing_image_advice
from .near_duplicates import have_near_duplicate, picture_hash
from .photos import open_photos
from .table_files import plain_name, read_rows, table_name
from .tables import is_embedded

logger = logging.getLogger(__name__)

REASONS = ("id", "url", "near_duplicate")
_COLUMNS = ("image", "images", "coco_id", "flickr_id", "url", "flickr_url")
_COCO_NAME = re.compile(r"(?:^|[/_])(0\d{11})\.\w+$")
_FLICKR_PHOTO = re.compile(r"flickr\.com/(?:photos/[^/]+/(\d+)|(?:\d+/)+(\d+)_)")
_HASHED_AT_ONCE = 256

# What identifies a photo, such as ("id", "coco 139"). The first part is the reason that a match is counted under.
Mark = tuple[str, str]


def remove_overlap(
    data: Any,
    evaluation: Any,
    output: PathLike,
    *,
    images: PathLike | Sequence[PathLike] | None = None,
    evaluation_images: PathLike | Sequence[PathLike] | None = None,
    split: str | None = None,
    evaluation_split: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Write the rows of `data` whose photo is in no `evaluation` table to a JSON Lines file, and return the counts.

    Photos match by key or COCO id, by URL or Flickr id and, given `images`, by near-duplicate picture.

    Args:
        evaluation: A table, or a list of them.
        images, evaluation_images: The folders or archives of each side's photos; one argument may serve both.
        columns: Our column names to those of `data`.
    """
    if Path(output).suffix.lower() != ".jsonl":
        raise UserError(f"The filtered table is JSON Lines, so {output} must end in .jsonl.")
    require_other_file(output, [data, evaluation])
    if evaluation_images and not images:
        raise UserError("Comparing pictures needs the pre-training photos too: give --images.")
    is_several = isinstance(evaluation, list | tuple) and not any(isinstance(row, Mapping) for row in evaluation)
    held_out: set[Mark] = set()
    held_out_keys: set[str] = set()
    for table in evaluation if is_several else [evaluation]:
        for _, keys, marks in _photo_rows(table, evaluation_split, {}, "validation"):
            held_out_keys.update(keys)
            held_out |= marks

    reasons: dict[str, str | None] = {}
    for _, keys, marks in _photo_rows(data, split, columns or {}, "train"):
        reason = min((reason for reason, _ in marks & held_out), key=REASONS.index, default=None)
        reasons |= {key: reasons.get(key) or reason for key in keys}
    if images:
        known = np.stack([digest for _, digest in _hashes(held_out_keys, evaluation_images or images)])
        hashed = _hashes({key for key, reason in reasons.items() if reason is None}, images)
        while part := dict(islice(hashed, _HASHED_AT_ONCE)):
            found = have_near_duplicate(np.stack(list(part.values())), known)
            reasons |= {key: "near_duplicate" for key, is_found in zip(part, found, strict=True) if is_found}

    rows: Counter[bool] = Counter()
    with replacing(output) as stream:
        for row, keys, _ in _photo_rows(data, split, columns or {}, "train"):
            rows[kept := not any(reasons[key] for key in keys)] += 1
            if kept:
                stream.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
    photos = Counter(reasons.values())
    removed: dict[str, int | None] = {reason: photos[reason] for reason in REASONS}
    return {
        "output": str(output),
        "rows_kept": rows[True],
        "rows_removed": rows[False],
        "photos_kept": photos[None],
        "photos_removed": removed if images else removed | {"near_duplicate": None},  # None: not looked for
    }


def _photo_rows(
    source: Any, split: str | None, columns: Mapping[str, str], role: str
) -> Iterator[tuple[Mapping[str, Any], list[str], set[Mark]]]:
    """Each row, its photos' keys and all that identifies them."""
    ours = {plain_name(columns.get(name, name)): name for name in _COLUMNS}
    number = None
    for number, row in read_rows(source, ours, split, role):
        cells = {
            ours[plain_name(name)]: [item for item in as_list(cell) or [cell] if item is not None and item != ""]
            for name, cell in row.items()
            if plain_name(name) in ours
        }
        try:
            keys = [parse_image(cell) for cell in cells.get("image") or cells.get("images") or []]
            if not keys or any(map(is_embedded, keys)):
                raise UserError("`image` must name a photo; map another column with --column image=NAME")
            yield row, keys, set(_marks(keys, cells))
        except ValueError as error:
            raise UserError(f"{table_name(source)}, row {number}: {error}.") from error
    if number is None:
        raise UserError(f"{table_name(source)} is empty: it has no rows of data.")


def _marks(keys: list[str], cells: Mapping[str, list[Any]]) -> Iterator[Mark]:
    def number(cell: Any) -> str:
        return parse_text(cell).removesuffix(".0").lstrip("0")

    yield from (("id", f"key {key}") for key in keys)
    named = [match[1] for key in keys if (match := _COCO_NAME.search(key))]
    yield from (("id", f"coco {number(cell)}") for cell in [*named, *cells.get("coco_id", [])])
    yield from (("url", f"flickr {number(cell)}") for cell in cells.get("flickr_id", []))
    for url in map(parse_text, [*cells.get("url", []), *cells.get("flickr_url", [])]):
        flickr = _FLICKR_PHOTO.search(url)  # a photo has one id, but a URL for each server and size
        yield "url", f"flickr {flickr[1] or flickr[2]}" if flickr else url.split("://")[-1]


def _hashes(keys: Collection[str], photos: PathLike | Sequence[PathLike]) -> Iterator[tuple[str, np.ndarray]]:
    with open_photos(photos) as readers:
        if missing := sorted(key for key in keys if key not in readers):
            advice = missing_image_advice(missing[0], readers)
            raise UserError(f"{photos} lacks {len(missing)} of the photos to compare, such as '{missing[0]}'. {advice}")
        for key in tqdm([key for key in readers if key in keys], "Comparing", unit="photo", delay=3):
            try:
                yield key, picture_hash(readers[key]())
            except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
                logger.warning("%s cannot be read (%s), so it is compared by id and URL alone.", key, error)
