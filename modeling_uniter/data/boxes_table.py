"""The table behind `uniter extract --boxes`."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pyarrow as pa

from ..processing.regions import MOST_REGIONS
from ..runtime.errors import UserError
from .columns import BOX, IMAGE, Column, list_of, parse_box
from .keys import find_keys
from .tables import TableSource, as_tables

logger = logging.getLogger(__name__)

BOXES = Column("boxes", pa.list_(BOX.type), list_of(parse_box), required=True, stand_in="box")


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
