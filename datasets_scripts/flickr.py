"""Flickr8k or Flickr30k captions to a table for `retrieval` and `pretrain`.

    python flickr.py results_20130124.token --photos test.txt --output flickr_test.jsonl
    python flickr.py dataset_flickr30k.json --split test --output flickr_test.jsonl

Also read: Flickr8k.token.txt, results.csv, and sentence files of Flickr30k Entities or their folder.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from conversion import argument_parser, convert
from layouts import Reader, Row, is_json

from modeling_uniter.data.table_files import delimited_rows
from modeling_uniter.runtime.errors import UserError

Lines = list[tuple[int, str]]

KARPATHY = {"images": [{"filename": str, "split": str, "sentences": [{"raw": str}]}]}
COLUMNS = ("image_name", "comment_number", "comment")
# `name.jpg#0<tab>caption` or `name.jpg| 0| caption`. One line of each published file strays from that a little.
CAPTION_LINE = re.compile(
    r"\s*(?P<image>[^#|\t]+?\.jpg)(?:\.\d)?\s*[#|]\s*(?P<number>[0-9]+)(?:\.0)?(?: *[|,;]|\s|$)(?P<text>[^\t]*)"
)
DELIMITER = re.compile(r'\.jpg"?\s*[#|]\s*"?\d+"? *([|,;\t])')
WIDER_HEADER = re.compile(r"image_name(.*\|\W*\w){3}", re.IGNORECASE)
# A spreadsheet that took the file for its own CSV has padded the header, or quoted a piece of a line.
SAVED_AS_CSV = re.compile(r'^image_name.*([,;])$|^"[^"]*\||^[^"]*([,;])"[^"]*""', re.IGNORECASE)
SENTENCE_FILE = re.compile(r"(?:.*_)?(\d+)\.txt(?:\.gz)?", re.IGNORECASE)
ENTITY = re.compile(r"\[/EN#\S+ ([^\]]*)]")


def published_lines(read: Reader, path: Path) -> Lines:
    """The numbered lines as they were before any spreadsheet saved them."""
    lines = [] if path.suffix.lower() in (".xlsx", ".xls", ".ods") else read.lines(path)
    delimiter = next((found[1] for _, line in lines if (found := DELIMITER.search(line))), None)
    if delimiter is None or any(WIDER_HEADER.search(line) for _, line in lines):
        cells = ((number, map(row.get, COLUMNS)) for number, row in read.table(path, COLUMNS))
        return [(number, "|".join(str(cell) for cell in row if cell is not None)) for number, row in cells]
    if delimiter == "|" and (mark := next(filter(None, (SAVED_AS_CSV.search(line) for _, line in lines)), None)):
        delimiter = mark[1] or mark[2] or ","
        pieces = [(number, next(csv.reader([line], delimiter=delimiter))) for number, line in lines]
    else:
        pieces = list(delimited_rows(path, delimiter, read.encoding))
    return [(number, delimiter.join(row).rstrip(delimiter)) for number, row in pieces if "".join(row).strip()]


def read_caption_lines(read: Reader, path: Path) -> list[Row]:
    captions: list[Row] = []
    for number, line in published_lines(read, path):
        if match := CAPTION_LINE.fullmatch(line.rstrip()):
            captions.append(match.groupdict())
        elif ".jpg" in line or (captions and COLUMNS[0] not in line.lower()):  # neither a title nor a header
            raise UserError(f"{path}, row {number}: expected `photo.jpg#0`, a tab and a caption. Download it again.")
    if len(captions) > 1 and looks_cut_short(captions):
        read.require_line_end(path)
    return captions


def looks_cut_short(captions: list[Row]) -> bool:
    """The last photo has fewer captions than any other, or the last caption lacks the full stop that most have."""
    *counts, last_count = Counter(row["image"] for row in captions).values()
    *stops, last_stop = (row["text"].rstrip(' "').endswith((".", "!", "?")) for row in captions)
    return last_count < min(counts, default=0) or (not last_stop and sum(stops) > len(stops) / 2)


def read_captions(read: Reader, path: Path) -> Iterator[Row]:
    if is_json(path):
        for photo in read.json(path, KARPATHY)["images"]:
            for number, sentence in enumerate(photo["sentences"]):
                yield {"image": photo["filename"], "number": number, "text": sentence["raw"], "split": photo["split"]}
    elif (named := SENTENCE_FILE.fullmatch(path.name)) and not any(".jpg" in line for _, line in read.lines(path)):
        for number, (_, line) in enumerate(read.lines(path)):
            yield {"image": f"{named[1]}.jpg", "number": number, "text": ENTITY.sub(r"\1", line)}
    else:
        yield from read_caption_lines(read, path)


def rows(read: Reader, captions: list[Path], photos: Path | None, split: str | None) -> Iterator[Row]:
    wanted = {PureWindowsPath(line.strip(' \t,;"')).stem for _, line in read.lines(photos)} if photos else None
    for path in captions:
        for file in sorted(path.glob("[!.]*.txt")) if path.is_dir() else [path]:
            for row in read_captions(read, file):
                stem = Path(row["image"]).stem
                if (wanted is None or stem in wanted) and split in (None, row.get("split")):
                    yield {"id": f"{row['image']}#{row.pop('number')}", "flickr_id": stem.partition("_")[0]} | row


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("captions", nargs="+", type=Path)
    parser.add_argument("--photos", type=Path, help="keep only these: a file with one name on each line")
    parser.add_argument("--split", help="keep only this split of Karpathy's JSON file")
    convert(parser, rows)
