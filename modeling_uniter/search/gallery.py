"""Search hits as one self-contained page."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from html import escape
from pathlib import Path
from typing import Any

from ..data.photo_sources import PhotoSources
from ..data.photos import open_photos, photo_file
from ..data.table_photos import Photos
from ..inference.thumbnails import data_url
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike
from ..runtime.outputs import OwnedFile

logger = logging.getLogger(__name__)

Hit = dict[str, Any]

THUMBNAIL = (320, 320)
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; overflow-wrap: anywhere }}
body {{ margin: 2rem }}
ol {{ display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(14rem, 1fr)); padding: 0 }}
li {{ list-style: none }}
img {{ height: 12rem; max-width: 100%; object-fit: contain; object-position: left }}
p {{ margin: 0.2rem 0 }}
small {{ display: block; opacity: 0.75 }}
</style>
<h1>{title}</h1>
{query}
<ol>
{hits}
</ol>
</html>
"""


class Gallery:
    """Pictures come from `images`, from where the index found them, or from the `other_places` that remain."""

    def __init__(
        self, path: PathLike, sources: PhotoSources, images: Photos | None, other_places: Sequence[str]
    ) -> None:
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise UserError(f"The gallery {path} must end in .html.")
        self.file, self.sources, self.images, self.other_places = (
            OwnedFile(path, "search"),
            sources,
            images,
            other_places,
        )

    def write(self, hits: Sequence[Hit], text: str | None, key: str | None, photo: object) -> None:
        """The query is one of `text`, the `key` of an indexed photo, and `photo`."""
        keys = {hit["image"] for hit in hits} | ({key} if key else set())
        with ExitStack() as stack:
            readers = self._readers(keys, stack)
            pictures = {key: _picture_or_reason(readers[key], key) for key in keys if key in readers}
        if len(pictures) < len(keys):
            logger.warning("The gallery lacks %d pictures. Give the photos with --images.", len(keys) - len(pictures))
        query = pictures.get(key or "", "") if photo is None else _picture(photo, "The query")
        items = "\n".join(_item(rank, hit, pictures.get(hit["image"], "")) for rank, hit in enumerate(hits, 1))
        with self.file.draft() as draft:
            page = PAGE.format(title=escape(text or "Texts that fit this photo"), query=query, hits=items)
            draft.write_text(page, "utf-8", "replace")

    def _readers(self, keys: set[str], stack: ExitStack) -> Mapping[str, Callable[[], bytes]]:
        files = {key: Path(self.sources.places.get(key, "/"), key) for key in keys}  # a key may be a whole path
        readers = {key: photo_file(file) for key, file in files.items() if os.path.isfile(file)}
        if self.images:
            readers |= stack.enter_context(open_photos(self.images))
        for place in [*map(str, self.sources.grouped(keys - readers.keys())), *self.other_places]:
            if not keys <= readers.keys():
                with suppress(*MISTAKES):  # it has gone, or was a store
                    readers = stack.enter_context(open_photos(place)) | readers
        return readers


def _picture_or_reason(read: Callable[[], bytes], key: str) -> str:
    try:
        return _picture(read(), key)
    except MISTAKES as error:
        logger.warning("The gallery has no picture of %s. %s", key, error)
        return f"<p>{escape(str(error))}</p>"


def _picture(photo: object, name: str) -> str:
    return f'<img alt="{escape(name)}" src="{data_url(photo, THUMBNAIL)}">'


def _item(rank: int, hit: Hit, picture: str) -> str:
    others = {name: value for name, value in hit.items() if name not in ("text", "score") and value not in (None, "")}
    details = "".join(f"<small>{escape(f'{name}: {value}')}</small>" for name, value in others.items())
    return f"<li>{picture}<p><b>{rank}.</b> {escape(hit.get('text', ''))} ({hit['score']:.3f})</p>{details}</li>"
