"""Search hits as one self-contained page."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from html import escape
from pathlib import Path
from typing import Any

from ..data.photos import open_photos
from ..inference.thumbnails import data_url
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, replacing

logger = logging.getLogger(__name__)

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


def write_gallery(
    path: PathLike, hits: Sequence[Mapping[str, Any]], text: str | None, photo: Any, images: Any, known: Sequence[str]
) -> None:
    """The query is `text` or `photo`. Pictures come from `images`, and from those of the `known` places that remain."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The gallery {path} must end in .html.")
    with ExitStack() as stack:
        readers: dict[str, Any] = {}
        for source in [*filter(os.path.exists, reversed(known)), *([images] if images else [])]:
            readers |= stack.enter_context(open_photos(source))
        if absent := [hit["image"] for hit in hits if hit["image"] not in readers]:
            logger.warning("The gallery lacks %d pictures. Give the photos with --images.", len(absent))

        def picture(key: str) -> str:
            return _picture(readers[key](), key) if key in readers else ""

        query = ""
        if isinstance(photo, str) and not os.path.isfile(photo):
            query = picture(photo)
        elif text is None and not isinstance(photo, Regions):
            query = _picture(photo, "The query")
        items = "\n".join(_item(rank, hit, picture(hit["image"])) for rank, hit in enumerate(hits, 1))
    with replacing(path) as stream:
        stream.write(PAGE.format(title=escape(text or "Texts that fit this photo"), query=query, hits=items))


def _picture(photo: Any, name: str) -> str:
    return f'<img alt="{escape(name)}" src="{data_url(photo, THUMBNAIL)}">'


def _item(rank: int, hit: Mapping[str, Any], picture: str) -> str:
    others = {name: value for name, value in hit.items() if name not in ("text", "score") and value not in (None, "")}
    details = "".join(f"<small>{escape(f'{name}: {value}')}</small>" for name, value in others.items())
    return f"<li>{picture}<p><b>{rank}.</b> {escape(hit.get('text', ''))} ({hit['score']:.3f})</p>{details}</li>"
