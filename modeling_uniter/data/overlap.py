"""The contamination filter: removing evaluation photos from a pre-training table."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path, PurePosixPath

from tqdm.auto import tqdm

from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.outputs import OwnedFile
from .columns import as_list, is_embedded, listed, parse_image
from .keys import AMBIGUOUS, find_keys, match_places
from .near_duplicates import as_thumbnails, have_near_duplicate, traits_of
from .photos import open_photos
from .table_files import Row, is_empty, plain_name
from .table_photos import Photos
from .tables import Table, TableSource, as_tables

logger = logging.getLogger(__name__)

REASONS = ("id", "url", "near_duplicate")
_COLUMNS = ("image", "images", "coco_id", "flickr_id", "url", "flickr_url")
_COCO_NAME = re.compile(r"(?:^|/|coco_(?:[a-z]+\d*_)?)(0\d{11})\.\w+$", re.IGNORECASE)
_FLICKR_RECORD = re.compile(r"^flickr30k_0*(\d+)\.npz$")  # in the original's databases
_FLICKR_URL = re.compile(r"flickr\.com/(?:photos/[^/]+/(\d+)|(?:\d+/)+(\d+)_)")
_ID = re.compile(r"\s*0*([1-9]\d*)(?:\.0)?\s*")  # NA, -1 and 0 are how programs write that there is none
_COMPARED_AT_ONCE = 1 << 15

Mark = tuple[str, str]  # what identifies a photo: ("coco", "139"), ("flickr", "42") or ("url", "a.org/1.jpg")
Marked = dict[str, set[Mark]]  # by the photo's name in a table


def remove_overlap(
    data: TableSource,
    evaluation: TableSource,
    output: PathLike,
    *,
    images: Photos | None = None,
    evaluation_images: Photos | None = None,
    split: str | None = None,
    evaluation_split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> dict[str, object]:
    """Write the rows of `data` whose photo is in no `evaluation` table to a JSON Lines file, and return the counts.

    Photos match by COCO id, by URL or Flickr id, by name where nothing shows them to differ and, given `images`, by
    near-duplicate picture.

    Args:
        data: The table to filter.
        evaluation: A table, or a list of them.
        output: The file to write.
        images, evaluation_images: The folders or archives of each side's photos; one argument may serve both.
        split: The splits of `data` to keep.
        evaluation_split: The splits of `evaluation` to remove, between commas. The default is all but `train`.
        columns: Our column names to those of `data`, and of the evaluation tables that have them.
        encoding: That of text files, if it is not UTF-8.
    """
    if Path(output).suffix.lower() != ".jsonl":
        raise UserError(f"The filtered table is JSON Lines, so {output} must end in .jsonl.")
    if evaluation_images and not images:
        raise UserError("Comparing pictures needs the pre-training photos too: give --images.")
    file = OwnedFile(output, "filter", [data, evaluation])
    table = Table(data, split, columns or {}, "train", encoding).whole()
    ours, reasons, namesakes, held_out = _marked(table), dict[str, str](), dict[str, str](), set[str]()
    for other in as_tables(evaluation, evaluation_split, None, "held out", encoding):
        theirs = _marked(other.mapped(table.columns))
        marks = set[Mark]().union(*theirs.values())
        for name in ours:
            if kinds := {kind for kind, _ in ours[name] & marks}:
                reasons[name] = "id" if "coco" in kinds else reasons.get(name, "url")
        namesakes |= _namesakes(ours, theirs, other.name, must_tell=not images)
        held_out.update(theirs)
    if images:
        known = dict(_thumbnails(held_out, evaluation_images or images))
        for name, is_copy in _copies([name for name in ours if name not in reasons], images, known):
            if is_copy:
                reasons[name] = "near_duplicate"
            elif namesakes.get(name) in known:
                del namesakes[name]
    reasons |= dict.fromkeys(namesakes, "id")

    rows: Counter[bool] = Counter()
    with file.draft() as path, path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        for row, photos in _photo_rows(table):
            rows[kept := reasons.keys().isdisjoint(photos)] += 1
            if kept:
                stream.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
    counts = Counter(reasons.values())
    removed: dict[str, int | None] = {reason: counts[reason] for reason in REASONS}
    return {
        "output": str(output),
        "rows_kept": rows[True],
        "rows_removed": rows[False],
        "photos_kept": len(ours) - len(reasons),
        "photos_removed": removed if images else removed | {"near_duplicate": None},  # None: not looked for
    }


def _marked(table: Table) -> Marked:
    marked: Marked = defaultdict(set)
    table.log_splits()
    for _, photos in _photo_rows(table):
        for name, marks in photos.items():
            marked[name] |= marks
    if not marked:
        raise UserError(f"{table.name} is empty: it has no rows of data.")
    return marked


def _photo_rows(table: Table) -> Iterator[tuple[Row, Marked]]:
    ours = table.their_names(_COLUMNS)
    for number, row in table.rows(ours):
        cells = {ours[plain_name(name)]: cell for name, cell in row.items() if plain_name(name) in ours}
        try:
            named = [cells["image"]] if cells.get("image") is not None else as_list(listed(cells.get("images"), None))
            names = [parse_image(cell) for cell in named or [] if not is_empty(cell)]
            if not names or any(map(is_embedded, names)):
                raise UserError("`image` must name a photo; map another column with --column image=NAME")
        except (ValueError, OSError) as error:
            raise UserError(f"{table.name}, row {number}: {error}.") from error
        photos: Marked = {name: set(_marks_in_name(name)) for name in names}
        for column in cells.keys() & _COLUMNS[2:]:
            items = as_list(cells[column]) or [cells[column]]
            for place, name in enumerate(names):
                own = [items[place]] if len(items) == len(names) else items
                photos[name].update(mark for item in own if (mark := _mark(column, str(item))))
        yield row, photos


def _marks_in_name(name: str) -> Iterator[Mark]:
    for kind, pattern in (("coco", _COCO_NAME), ("flickr", _FLICKR_RECORD)):
        if found := pattern.search(name):
            yield kind, found[1].lstrip("0")


def _mark(column: str, cell: str) -> Mark | None:
    if column.endswith("_id"):
        return (column.removesuffix("_id"), found[1]) if (found := _ID.fullmatch(cell)) else None
    if found := _FLICKR_URL.search(cell):  # a photo has one id, but a URL for each server and size
        return "flickr", found[1] or found[2]
    return ("url", cell.strip().split("://")[-1]) if re.search(r"\w\.\w", cell) else None


def _namesakes(ours: Marked, theirs: Marked, table: str, must_tell: bool) -> dict[str, str]:
    """Our photos to the evaluation photos of the same name, unless their ids or URLs differ."""

    def fits(names: list[str], keys: Marked, marked: Marked) -> Iterator[tuple[str, str]]:
        known = list(keys)
        places = match_places([_FLICKR_RECORD.sub(r"\1", name) for name in names], known).to_pylist()
        for name, place in zip(names, places, strict=True):
            if name in keys or place not in (None, AMBIGUOUS):
                yield name, name if name in keys else known[place]
            elif place == AMBIGUOUS and must_tell and not marked[name]:
                raise UserError(
                    f"Comparing with {table}: '{name}' could be several photos. Give --images to compare the pictures, "
                    f"or write whole paths or a `coco_id` or `url` column."
                )

    def differ(first: set[Mark], second: set[Mark]) -> bool:
        return not first & second and bool({kind for kind, _ in first} & {kind for kind, _ in second})

    numbers = [name for name in ours if PurePosixPath(name).suffix in ("", ".npz")]
    pairs = [*((own, other) for other, own in fits(list(theirs), ours, theirs)), *fits(numbers, theirs, ours)]
    return {own: other for own, other in pairs if not differ(ours[own], theirs[other])}


def _copies(names: Collection[str], photos: Photos, known: Mapping[str, bytes]) -> Iterator[tuple[str, bool]]:
    if not known:
        raise UserError("None of the evaluation photos can be read.")
    ours, others = _thumbnails(names, photos), as_thumbnails(known.values())
    while part := dict(islice(ours, _COMPARED_AT_ONCE)):
        yield from zip(part, have_near_duplicate(as_thumbnails(part.values()), others), strict=True)


def _thumbnails(names: Collection[str], photos: Photos) -> Iterator[tuple[str, bytes]]:
    with open_photos(photos) as readers:
        names_of = defaultdict(list)
        for name, key in zip(names, find_keys(names, readers, lambda _: "", str(photos)).to_pylist(), strict=True):
            names_of[key].append(name)
        for key in tqdm([key for key in readers if key in names_of], "Comparing", unit="photo", delay=3):
            try:
                found = traits_of(readers[key]()).thumbnail
            except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
                logger.warning("%s cannot be read (%s), so it is compared by name, id and URL alone.", key, error)
            else:
                yield from ((name, found) for name in names_of[key])
