"""A batch of a dataset's own rows as examples."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from ..data.columns import Column, parse_image
from ..data.combined import DictionarySource
from ..data.examples import Examples
from ..data.tables import Table
from ..processing.processing_uniter import UniterProcessor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.identity import digest

Row = Mapping[str, Any]


class TableTask(Protocol):
    name: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]

    def prepare(self, examples: Examples) -> Examples: ...


def examples_of(
    rows: Sequence[Row], task: TableTask, processor: UniterProcessor, store: Mapping[str, Regions] | None
) -> Examples:
    """A row's photo is a key of `store`, or a picture or a path for the processor's extractor, or `Regions`."""
    regions: dict[str, Regions] = {}

    def key_of(photo: object) -> str:
        key = digest(photo.features.float().numpy(force=True)) if isinstance(photo, Regions) else parse_image(photo)
        if isinstance(photo, Regions):
            regions[key] = photo
        elif store is not None and isinstance(photo, str | os.PathLike):
            if key not in store:
                raise UserError(f"The collator's `regions` have no photo '{photo}'. Extract it, or correct the name.")
            regions[key] = store[key]
        elif key not in regions:
            regions[key] = processor.get_extractor()(photo)
        return key

    def with_keys(row: Row) -> Row:
        if "images" in row:
            return {**row, "images": list(map(key_of, row["images"]))}
        if "image" not in row:
            raise UserError("These rows have no `image`. Under `Trainer`, set remove_unused_columns=False.")
        return {**row, "image": key_of(row["image"])}

    examples = Examples.read(task.name, [Table(list(map(with_keys, rows)))], task.columns)
    return task.prepare(examples).with_regions(DictionarySource(regions))
