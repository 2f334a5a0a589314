"""Reading a corpus's files, each checked against its published layout, so that any later error is a fault of ours.

A layout looks like the JSON that it describes: `{"images": [{"id": int}]}`. Fields that it does not name may be there.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import FailFast, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from modeling_uniter.data.table_files import json_document, json_lines, plain_name, text_lines
from modeling_uniter.data.tables import Table
from modeling_uniter.runtime.errors import UserError

Row = dict[str, Any]
BOX = Annotated[list[float], Field(min_length=4, max_length=4)]
SIZE = {"width": int, "height": int}


def _type_of(layout: object) -> Any:
    if isinstance(layout, list):
        return Annotated[list[_type_of(layout[0])], FailFast()]  # type: ignore[misc]
    if isinstance(layout, dict):
        return TypedDict("Record", {name: _type_of(part) for name, part in layout.items()})  # type: ignore[operator]
    return layout


def checker(layout: object) -> Callable[[object, object], Any]:
    """A function of some content and its origin, which returns the content or refuses it."""
    adapter = TypeAdapter(_type_of(layout))

    def checked(content: object, origin: object) -> object:
        try:
            adapter.validate_python(content, strict=True)
        except ValidationError as error:
            fault = error.errors()[0]
            place = "".join(f"[{step!r}]" for step in fault["loc"]) or "the top"
            raise UserError(
                f"{origin} is not in the published layout, at {place}: {fault['msg']}. See --help."
            ) from None
        return content

    return checked


class ById(dict[object, Row]):
    """The records that other records refer to."""

    def __init__(self, records: Iterable[Row], field: str, origin: Path, kind: str) -> None:
        super().__init__((record.get(field, record.get("id")), record) for record in records)
        self.origin, self.kind = origin, kind

    def __missing__(self, key: object) -> Row:
        raise UserError(f"{self.origin} has no {self.kind} {key}. Give whole files, of the same split and release.")


@dataclass
class Reader:
    encoding: str | None = None
    photos: Collection[str] | None = None  # those in --images, without --prefix

    def json(self, path: Path, layout: object) -> Any:
        return checker(layout)(json_document(path, self.encoding), path)

    def json_by_id(self, path: Path, layout: object) -> Iterator[tuple[str, Row]]:
        """For one object that holds each record under its id."""
        checked = checker(layout)
        return ((key, checked(record, f"{path}, id {key}")) for key, record in self.json(path, dict).items())

    def json_lines(self, path: Path, layout: object) -> Iterator[Row]:
        checked = checker(layout)
        return (checked(record, f"{path}, row {number}") for number, record in json_lines(path, self.encoding))

    def table(self, path: Path, columns: Sequence[str]) -> Iterator[tuple[int, Row]]:
        """Numbered rows under plain column names. `columns` tell the header from a title."""
        for number, row in Table(path, columns={name: name for name in columns}, encoding=self.encoding).rows():
            yield number, {plain_name(name): cell for name, cell in row.items()}

    def lines(self, path: Path) -> list[tuple[int, str]]:
        """The numbered lines that hold more than a spreadsheet's empty cells."""
        return [(number, line) for number, line in text_lines(path, self.encoding) if line.strip(' \t,;|"')]

    def visual_genome_photos(self, image_data: Path) -> ById:
        return ById(self.json(image_data, [SIZE]), "image_id", image_data, "photo")

    def require_line_end(self, path: Path) -> None:
        """For a file whose last line looks unfinished. A download that is cut short stops within a line."""
        number, line = max(text_lines(path, self.encoding, keep_ends=True))
        if not line.endswith(("\n", "\r")):
            raise UserError(
                f"{path}, row {number}: the file seems to be cut short. Download it again or, if it is whole, end it "
                f"with a line break."
            )


def is_json(path: Path) -> bool:
    return ".json" in map(str.lower, path.suffixes)
