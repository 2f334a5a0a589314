"""Conceptual Captions to a table for `pretrain`.

    python conceptual_captions.py Train_GCC-training.tsv --images PHOTOS --output cc.jsonl

The corpus gives only URLs. Photos are expected under their line's index, from 0: 000000000.jpg, 000000001.jpg and so
on. With --images, lines whose download failed are left out.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import Row, argument_parser, convert, text_lines

from modeling_uniter.runtime.errors import UserError


def rows(captions: Path, digits: int) -> Iterator[Row]:
    index = 0
    for number, line in text_lines(captions):
        text, tab, url = line.strip(" ").rpartition("\t")
        if index == 0 and "://" not in url:  # the header that download tools need
            continue
        if not tab:
            raise UserError(f"{captions}, row {number}: expected a caption, a tab and a URL.")
        yield {"id": index, "image": f"{index:0{digits}d}.jpg", "text": text, "url": url}
        index += 1


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--digits", type=int, default=9, help="length of the photos' zero-padded names")
    convert(parser, rows)
