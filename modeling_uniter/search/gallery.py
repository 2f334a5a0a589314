"""Search hits as HTML that needs no other file."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, TypedDict

from ..inference.pages import Mark, card, cards, colours_of, note, percent, picture_or_reason

if TYPE_CHECKING:
    from ..data.store import RegionStore

Hit = dict[str, Any]

NOTHING_FITS = "Nothing fits this query."
POOR_FIT = "Nothing seems to fit this query. These are the nearest."
EVEN_MATCH = 0.5


class Found(TypedDict):
    box: list[float]
    words: str


def verdict(hits: Sequence[Hit], by_likeness: bool = False) -> str | None:
    """What to tell the user if no hit is likely to fit. Some photo is always the most like another."""
    if not hits:
        return NOTHING_FITS
    return POOR_FIT if not by_likeness and max(hit["match"] for hit in hits) < EVEN_MATCH else None


def marks_of(hits: Sequence[Hit]) -> list[list[Mark]]:
    """Each hit's boxes. The same words have the same colour in all."""
    colours = colours_of(found["words"] for hit in hits for found in hit["boxes"])
    return [[Mark(found["box"], found["words"], colours[found["words"]]) for found in hit["boxes"]] for hit in hits]


def columns_of(hit: Hit) -> dict[str, object]:
    return {name: cell for name, cell in hit.items() if name not in ("image", "score", "match", "boxes", "path")}


def gallery(hits: Sequence[Hit], read: Callable[[str], bytes], store: "RegionStore", by_likeness: bool = False) -> str:
    def item(rank: int, hit: Hit, marks: Sequence[Mark]) -> str:
        picture = picture_or_reason(read, hit["image"], marks, store.read(hit["image"], False).size)
        return card(picture, f"{rank}. Match {percent(hit['match'])}", {"image": hit["image"]} | columns_of(hit))

    warning = verdict(hits, by_likeness)
    return (note(warning) if warning else "") + cards(map(item, count(1), hits, marks_of(hits)))
