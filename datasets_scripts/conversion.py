"""What the converters share: reading lines, and writing a table whole or not at all."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from modeling_uniter.data.files import replacing

Row = dict[str, Any]


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The non-empty lines, with their numbers."""
    with path.open(encoding="utf-8-sig") as stream:
        yield from ((number, line.rstrip("\n")) for number, line in enumerate(stream, 1) if line.strip())


def json_lines(path: Path) -> Iterator[Row]:
    for number, line in text_lines(path):
        try:
            yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, row {number}: invalid JSON ({error.msg}).") from error


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", required=True, type=Path, help="the JSON Lines table to write")
    parser.add_argument("--prefix", default="", help="put before every image key, such as val2014/")
    return parser


def convert(parser: argparse.ArgumentParser, rows: Callable[..., Iterable[Row]]) -> None:
    """Call `rows` with the command's own arguments and write what it yields."""
    options = vars(parser.parse_args())
    output, prefix = options.pop("output"), options.pop("prefix")
    written = empty = 0
    try:
        with replacing(output) as stream:
            for row in rows(**options):
                if isinstance(row.get("text"), str):
                    row["text"] = row["text"].strip()
                if row.get("text") == "":
                    empty += 1
                    continue
                row |= {"images": [prefix + key for key in row["images"]]} if "images" in row else {"image": prefix + row["image"]}
                stream.write(json.dumps({name: value for name, value in row.items() if value is not None}) + "\n")
                written += 1
            if not written:
                raise ValueError("No rows were found. Check the input files and the split.")
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        sys.exit(f"{parser.prog}: error: record {written + empty + 1} is not in the published layout ({error!r}). See --help.")
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")
    print(json.dumps({"output": str(output), "rows": written, "without_text": empty}))
