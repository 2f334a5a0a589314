"""The two layouts of bottom-up TSV files: Caffe's six columns and LXMERT's ten."""

import base64
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ..data.text_files import text_lines
from ..processing.bottom_up import ATTRIBUTES, OBJECTS
from ..processing.faster_rcnn import FEATURE_SIZE
from ..processing.regions import Regions
from ..runtime.errors import UserError

# Neither layout records how its regions were chosen, so no preset is stated.
TSV_FEATURES = {"name": "bottom-up"}
_LAYOUTS = (
    ("id", "width", "height", "count", "boxes", "features"),
    ("id", "height", "width", "objects", "scores", "attributes", "attribute_scores", "count", "boxes", "features"),
)


def tsv_lines(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's number, its id as written, and its cells, still undecoded."""
    for number, line in text_lines(path):
        cells = [cell.strip(' "') for cell in line.rstrip().split("\t")]
        if any(cells) and cells[-1].lower() != "features":  # neither empty nor a header
            if not cells[0]:
                raise UserError(f"{path}, row {number} has no id. Give it one, or remove the row.")
            yield number, cells[0], cells


def tsv_regions(cells: list[str], where: str) -> Regions:
    layout = next((names for names in _LAYOUTS if len(names) == len(cells)), None)
    if layout is None:
        raise UserError(f"{where} has {len(cells)} columns, and a bottom-up row 6 or 10. It may be cut short.")
    row = dict(zip(layout, cells, strict=True))

    def array(name: str, dtype: str = "<f4") -> torch.Tensor:
        text = row[name].removeprefix("b'").removesuffix("'")  # Python 3 ports of the extractor write bytes so
        values = np.frombuffer(base64.b64decode(text, validate=True), dtype)
        return torch.from_numpy(values.reshape(int(float(row["count"])), -1).copy())

    try:
        regions = Regions(array("features"), array("boxes"), (int(float(row["width"])), int(float(row["height"]))))
        if "objects" in row:
            regions.scores = array("scores").flatten()
            regions.objects = [OBJECTS[index] for index in array("objects", "<i8").flatten()]
            regions.attributes = [ATTRIBUTES[index] for index in array("attributes", "<i8").flatten()]
    except (ValueError, IndexError, OverflowError) as error:
        raise UserError(
            f"{where} is damaged or cut short ({error}). Copy the file again, or remove the row."
        ) from error
    regions.check(where)
    regions.extractor = dict(TSV_FEATURES) if regions.features.shape[1] == FEATURE_SIZE else None
    return regions
