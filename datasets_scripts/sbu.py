"""SBU Captions to a table for `pretrain`.

    python sbu.py sbu-captions-all.json --images PHOTOS --output sbu.jsonl

Photos are expected under the last part of their URL. With --images, those whose download failed are left out.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import Row, argument_parser, convert

from modeling_uniter.runtime.files import read_json


def rows(captions: Path) -> Iterator[Row]:
    content = read_json(captions)
    for index, (url, text) in enumerate(zip(content["image_urls"], content["captions"], strict=True)):
        yield {"id": index, "image": url.rpartition("/")[2], "text": text, "url": url}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("captions", type=Path)
    convert(parser, rows)
