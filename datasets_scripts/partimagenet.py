"""PartImageNet, in either release, to a table for the `parts` probe.

python partimagenet.py annotations/train --output train.jsonl   # Seg: PNG masks; the photos are images/train
python partimagenet.py train.json --output train.jsonl          # OOD: polygons; the photos are train/SYNSET/
"""

from collections.abc import Iterator
from pathlib import Path

import coco_instances
import numpy as np
from conversion import argument_parser, convert
from layouts import Reader, Row
from PIL import Image

from modeling_uniter.probing.segmentation import encode_mask
from modeling_uniter.runtime.errors import UserError, refusals_as_mistakes

PARTS = {
    "Quadruped": ["Head", "Body", "Foot", "Tail"],
    "Biped": ["Head", "Body", "Hand", "Foot", "Tail"],
    "Fish": ["Head", "Body", "Fin", "Tail"],
    "Bird": ["Head", "Body", "Wing", "Foot", "Tail"],
    "Snake": ["Head", "Body"],
    "Reptile": ["Head", "Body", "Foot", "Tail"],
    "Car": ["Body", "Tier", "Side Mirror"],
    "Bicycle": ["Body", "Head", "Seat", "Tier"],
    "Boat": ["Body", "Sail"],
    "Aeroplane": ["Head", "Body", "Engine", "Wing", "Tail"],
    "Bottle": ["Mouth", "Body"],
}
NAMES = [f"{whole} {part}" for whole, parts in PARTS.items() for part in parts]  # the next value is the background
SYNSET_LENGTH = 9


def rows(read: Reader, annotations: Path) -> Iterator[Row]:
    if not annotations.is_dir():
        for row in coco_instances.rows(read, annotations):
            yield row | {"image": f"{row['image'][:SYNSET_LENGTH]}/{row['image']}", "box": None, "crowd": None}
        return
    for file in sorted(annotations.glob("[!.]*.png")):
        with refusals_as_mistakes(file, (OSError, SyntaxError)), Image.open(file) as mask:
            values, photo = np.array(mask), {"image": f"{file.stem}.JPEG"}
        if values.ndim != 2 or values.max() > len(NAMES):
            raise UserError(f"{file} is not a mask of parts. Give annotations/SPLIT, not SPLIT_whole.")
        if not (present := np.unique(values[values < len(NAMES)]).tolist()):
            yield photo
        for value in present:
            yield photo | {"label": NAMES[value], "mask": encode_mask(values == value)}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path, help="a folder of PNG masks, or a JSON file")
    convert(parser, rows)
