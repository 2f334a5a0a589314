"""The table behind `uniter extract --boxes`."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..processing.regions import MOST_REGIONS
from ..runtime.errors import UserError
from .columns import BOX, IMAGE, Column, list_of, parse_box
from .keys import missing_image_advice, with_numbers_resolved
from .tables import Table

logger = logging.getLogger(__name__)

BOXES = Column("boxes", pa.list_(BOX.type), list_of(parse_box), required=True, stand_in="box")


@dataclass
class GivenBoxes:
    """One photo's boxes, and where they were written, for error messages."""

    corners: list[list[float]]
    origin: str


def read_boxes(source: Any, keys: Collection[str], columns: Mapping[str, str] | None) -> dict[str, GivenBoxes]:
    """Each photo's boxes in the order written. Later rows add only the boxes that the photo does not have yet."""
    table = Table(source, columns=columns or {})
    given: dict[str, GivenBoxes] = {}
    rows = table.read([IMAGE, BOXES, BOX])
    named = with_numbers_resolved(rows["image"].combine_chunks(), pa.array(list(keys), pa.string()))
    for batch in rows.set_column(rows.column_names.index("image"), "image", named).to_batches():
        for row in batch.to_pylist():
            key, where = row["image"], f"{table.name}, row {row['row']}"
            if key not in keys:
                raise UserError(f"{where}: there is no photo '{key}'. {missing_image_advice(key, keys)}")
            corners = [row["box"]] if row["boxes"] is None else row["boxes"]
            if key in given:
                given[key].corners += [box for box in corners if box not in given[key].corners]
                given[key].origin = f"{table.name}, rows of {key}"
                if len(given[key].corners) > MOST_REGIONS:
                    raise UserError(f"{where}: '{key}' has over the {MOST_REGIONS:,} boxes that a photo takes.")
            elif corners:
                given[key] = GivenBoxes(corners, f"{where} ({key})")
    if not given:
        raise UserError(f"{table.name} holds no boxes.")
    if len(given) < len(keys):
        logger.warning("%d photos have no box in %s and are left out.", len(keys) - len(given), table.name)
    return given
