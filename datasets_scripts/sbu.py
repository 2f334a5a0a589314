"""SBU Captions to a table for `pretrain`.

    python sbu.py sbu-captions-all.json --images PHOTOS --output sbu.jsonl

Photos are expected under the last part of their URL. With --images, those whose download failed are left out.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, convert
from layouts import Reader, Row

from modeling_uniter.runtime.errors import UserError


def rows(read: Reader, captions: Path) -> Iterator[Row]:
    content = read.json(captions, {"image_urls": [str], "captions": [str]})
    urls, texts = content["image_urls"], content["captions"]
    if len(urls) != len(texts):
        raise UserError(f"{captions} has {len(urls)} URLs for {len(texts)} captions. Download it again.")
    for index, (url, text) in enumerate(zip(urls, texts, strict=True)):
        yield {"id": index, "image": url.rpartition("/")[2], "text": text, "url": url}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("captions", type=Path)
    convert(parser, rows)
