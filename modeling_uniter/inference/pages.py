"""What our pages share: their frame, and photos with boxes on them. Every text that comes in is escaped here."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from importlib import resources
from itertools import cycle
from operator import mul
from pathlib import Path
from typing import NamedTuple

from ..processing.photo import Size, read_photo
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import OwnedFile, PathLike

THUMBNAIL = (360, 360)
LONGEST_CELL = 300
# Light enough for black text, and told apart with most kinds of colour blindness.
COLOURS = ("#ffb000", "#56b4e9", "#00e0a0", "#ff8ad8", "#f0e442", "#ff7f50", "#b9a0ff", "#a6e22e", "#ffffff", "#00e5ff")
STYLE = (resources.files(__package__) / "pages.css").read_text("utf-8")
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }}
body {{ margin: clamp(0.75rem, 3vw, 2rem) }}
{style}</style>
<main class="results">
<h1>{title}</h1>
{body}
</main>
</html>
"""


class Mark(NamedTuple):
    """A box in pixels, and its label. Without a `colour`, each label of a picture gets the next."""

    box: Sequence[float]
    label: str
    colour: str | None = None


def page_file(path: PathLike, owner: str, inputs: object = ()) -> OwnedFile:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The page {path} must end in .html.")
    return OwnedFile(path, owner, inputs)


def write_page(file: OwnedFile, title: str, body: str) -> None:
    with file.draft() as draft:
        draft.write_text(PAGE.format(title=escape(title), style=STYLE, body=body), "utf-8", "replace")


def as_jpeg(photo: object, largest: Size) -> bytes:
    image, buffer = read_photo(photo).image.copy(), io.BytesIO()
    image.thumbnail(largest)
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return buffer.getvalue()


def data_url(photo: object, largest: Size) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(as_jpeg(photo, largest)).decode()}"


def colours_of(labels: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(labels), cycle(COLOURS), strict=False))


def figure(url: str, name: str, size: Size, marks: Sequence[Mark] = ()) -> str:
    """The labels stand under the photo, where they hide nothing and nothing cuts them."""
    (width, height), boxes, labels = size, [], Counter[tuple[str, str]]()
    colours = colours_of(mark.label for mark in marks)
    for (x1, y1, x2, y2), label, colour in marks:
        place = f"left:{x1 / width:.2%};top:{y1 / height:.2%};width:{(x2 - x1) / width:.2%}"
        style = f"{place};height:{(y2 - y1) / height:.2%};--colour:{(colour := colour or colours[label])}"
        boxes.append(f'<span class="box" style="{style}" title="{escape(label)}"></span>')
        labels[label, colour] += 1
    legend = "".join(
        f'<span style="--colour:{colour}">{escape(label)}{f" × {count}" * (count > 1)}</span>'
        for (label, colour), count in labels.items()
    )
    photo = f'<div class="photo"><img alt="{escape(name)}" src="{escape(url)}">{"".join(boxes)}</div>'
    return f'<figure style="--aspect:{width / height:.4f}">{photo}<figcaption>{legend}</figcaption></figure>'


def picture(
    photo: object, name: str, marks: Sequence[Mark] = (), size: Size | None = None, largest: Size = THUMBNAIL
) -> str:
    """A `figure` that holds its photo. `size` is the one that the boxes refer to, if it is not the photo's own."""
    photo = read_photo(photo, name)
    scales = [own / given for own, given in zip(photo.size, size or photo.size, strict=True)] * 2
    scaled = [mark._replace(box=list(map(mul, mark.box, scales))) for mark in marks]
    return figure(data_url(photo, largest), name, photo.size, scaled)


def picture_or_reason(
    read: Callable[[str], bytes], key: str, marks: Sequence[Mark] = (), size: Size | None = None
) -> str:
    try:
        return picture(read(key), key, marks, size)
    except MISTAKES as error:
        return note(str(error))


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def percent(probability: float) -> str:
    return f"{probability:.0%}"


def shortened(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return escape(text if len(text) <= LONGEST_CELL else text[:LONGEST_CELL] + "…")


def card(pictures: str, heading: str, details: Mapping[str, object]) -> str:
    lines = (f"{shortened(name)}: {shortened(cell)}" for name, cell in details.items() if cell not in (None, "", []))
    return f"<li>{pictures}<p>{shortened(heading)}</p>{''.join(f'<small>{line}</small>' for line in lines)}</li>"


def cards(items: Iterable[str]) -> str:
    return '<ol class="cards">\n' + "\n".join(items) + "\n</ol>"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Each row's first cell is its heading."""

    def cell(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else shortened("" if value is None else value)

    head = "".join(f'<th scope="col">{cell(name)}</th>' for name in header)
    lines = (
        f'<th scope="row">{cell(name)}</th>' + "".join(f"<td>{cell(v)}</td>" for v in rest) for name, *rest in rows
    )
    return scrolling(f"<tr>{head}</tr>" + "".join(f"<tr>{line}</tr>" for line in lines))


def scrolling(rows: str) -> str:
    return f'<div class="scrolls" tabindex="0"><table>{rows}</table></div>'
