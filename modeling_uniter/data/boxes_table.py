"""The table behind `uniter extract --boxes`."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pyarrow as pa
import torch
from tqdm.auto import tqdm

from ..processing.regions import MOST_REGIONS, Regions, checked_boxes
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.identity import digest
from .columns import BOX, IMAGE, Column, as_list, list_of, parse_box, parse_count, parse_text
from .keys import find_keys
from .store_writer import StoreWriter
from .tables import TableSource, as_tables

logger = logging.getLogger(__name__)

BOXES = Column("boxes", pa.list_(BOX.type), list_of(parse_box), required=True, stand_in="box")
SIZE = [Column(side, pa.int32(), parse_count, required=True) for side in ("width", "height")]
NAME = Column("name", pa.string(), parse_text)


def _parse_names(cell: object) -> list[str]:
    return list(map(parse_text, [cell] if (items := as_list(cell)) is None else items))


NAMES = Column("names", pa.list_(pa.string()), _parse_names, required=True, stand_in="name", separable=True)


@dataclass
class GivenBoxes:
    """One photo's boxes, and where they were written, for error messages."""

    corners: list[list[float]]
    origin: str


def read_boxes(
    source: TableSource, keys: Collection[str], columns: Mapping[str, str] | None, encoding: str | None = None
) -> dict[str, GivenBoxes]:
    """Each photo's boxes in the order written. Later rows add only the boxes that the photo does not have yet."""
    rows = pa.concat_tables(
        table.read([IMAGE, BOXES, BOX]) for table in as_tables(source, None, columns, None, encoding)
    )

    def where(place: int) -> str:
        return f"{rows['source'][place]}, row {rows['row'][place]}"

    names = rows["image"].unique()
    found = find_keys(names, keys, lambda place: where(rows["image"].index(names[place]).as_py()))
    key_of = dict(zip(names.to_pylist(), found.to_pylist(), strict=True))
    given: dict[str, GivenBoxes] = {}
    for row in (row for batch in rows.to_batches() for row in batch.to_pylist()):
        key, corners = key_of[row["image"]], [row["box"]] if row["boxes"] is None else row["boxes"]
        if key in given:
            given[key].corners += [box for box in corners if box not in given[key].corners]
            given[key].origin = f"{row['source']}, rows of {key}"
            if len(given[key].corners) > MOST_REGIONS:
                raise UserError(f"{given[key].origin}: there are over the {MOST_REGIONS:,} boxes that a photo takes.")
        elif corners:
            given[key] = GivenBoxes(corners, f"{row['source']}, row {row['row']} ({key})")
    if not given:
        raise UserError(f"{rows['source'][0]} holds no boxes.")
    if len(given) < len(keys):
        logger.warning("%d photos have no box in %s and are left out.", len(keys) - len(given), rows["source"][0])
    return given


def store_boxes(
    source: TableSource, output_dir: PathLike, columns: Mapping[str, str] | None, encoding: str | None
) -> None:
    """A store without photos. Every row is checked before any is written."""
    wanted = [IMAGE, *SIZE, BOXES, BOX, NAMES, NAME]
    rows = pa.concat_tables(table.read(wanted) for table in as_tables(source, None, columns, None, encoding))
    photos = _named_boxes(rows)
    with StoreWriter(output_dir, None, None, without_photos=True) as writer:
        for key, regions in tqdm(photos.items(), "Storing", unit="photo", delay=3):
            fingerprint = digest(regions.size, regions.boxes.numpy(), regions.objects)
            if writer.fingerprints.get(key) != fingerprint:
                writer.add(key, regions, fingerprint, annotated=True, photo=digest("without photos", key))


def _named_boxes(rows: pa.Table) -> dict[str, Regions]:
    """As in `read_boxes`, a photo's later rows add only what it lacks."""
    photos: dict[str, Regions] = {}
    for row in (row for batch in rows.to_batches(10_000) for row in batch.to_pylist()):
        where, size = f"{row['source']}, row {row['row']} ({row['image']})", (row["width"], row["height"])
        corners = [row["box"]] if row["boxes"] is None else row["boxes"]
        names = [row["name"]] if row["names"] is None else row["names"]
        if len(names) != len(corners) or not all(names):
            raise UserError(f"{where}: there are {len(corners)} boxes and the names {names!r:.80}. Name each box.")
        if not min(size):
            raise UserError(f"{where}: `width` and `height` are the photo's in pixels, and cannot be 0.")
        boxes = checked_boxes(corners, size, where) if corners else torch.empty(0, 4)
        if (earlier := photos.get(row["image"])) is not None:
            if earlier.size != size:
                raise UserError(f"{where}: its size is {size}, and {earlier.size} in an earlier row. Correct one.")
            known = list(zip(earlier.objects or (), earlier.boxes.tolist(), strict=True))
            new = [place for place, pair in enumerate(zip(names, boxes.tolist(), strict=True)) if pair not in known]
            names, boxes = [*(earlier.objects or ()), *(names[n] for n in new)], torch.cat([earlier.boxes, boxes[new]])
            if len(boxes) > MOST_REGIONS:
                raise UserError(f"{where}: there are over the {MOST_REGIONS:,} boxes that a photo takes.")
        photos[row["image"]] = Regions(torch.empty(len(boxes), 0), boxes, size, objects=names)
    return photos
