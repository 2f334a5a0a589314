"""Flickr8k or Flickr30k captions to a table for `retrieval` and `pretrain`.

    python flickr.py results_20130124.token --photos test.txt --output flickr_test.jsonl
    python flickr.py dataset_flickr30k.json --split test --output flickr_test.jsonl

Also read: Flickr8k.token.txt, results.csv, and sentence files of Flickr30k Entities or their folder.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from conversion import Row, argument_parser, convert, text_lines

from modeling_uniter.runtime.errors import UserError
from modeling_uniter.runtime.files import read_json

# `name.jpg#0<tab>caption` or `name.jpg| 0| caption`. One line of each published file strays from that a little.
CAPTION_LINE = re.compile(r"(?P<image>[^#|\t]+?\.jpg)(?:\.\d)?\s*[#|]\s*(?P<number>\d+)\s*\|?(?P<text>.*)")
ENTITY = re.compile(r"\[/EN#\S+ ([^\]]*)]")


def read_captions(path: Path) -> Iterator[Row]:
    if path.suffix.lower() == ".json":
        for photo in read_json(path)["images"]:
            for number, sentence in enumerate(photo["sentences"]):
                yield {"image": photo["filename"], "number": number, "text": sentence["raw"], "split": photo["split"]}
        return
    for place, (number, line) in enumerate(text_lines(path)):
        if match := CAPTION_LINE.fullmatch(line.strip()):
            yield match.groupdict()
        elif ENTITY.search(line) or path.stem.isdecimal():
            yield {"image": f"{path.stem.rpartition('_')[2]}.jpg", "number": place, "text": ENTITY.sub(r"\1", line)}
        elif not line.lower().startswith("image_name"):
            raise UserError(f"{path}, row {number}: expected `photo.jpg#0`, a tab and a caption.")


def rows(captions: list[Path], photos: Path | None, split: str | None) -> Iterator[Row]:
    wanted = {Path(line.strip()).stem for _, line in text_lines(photos)} if photos else None
    for path in captions:
        for file in sorted(path.glob("*.txt")) if path.is_dir() else [path]:
            for row in read_captions(file):
                stem = Path(row["image"]).stem
                if (wanted is None or stem in wanted) and split in (None, row.get("split")):
                    yield {"id": f"{row['image']}#{row.pop('number')}", "flickr_id": stem.partition("_")[0]} | row


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("captions", nargs="+", type=Path)
    parser.add_argument("--photos", type=Path, help="keep only these: a file with one name on each line")
    parser.add_argument("--split", help="keep only this split of Karpathy's JSON file")
    convert(parser, rows)
