"""Search hits as HTML that needs no other file."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any, TypedDict

from ..data.store import RegionStore
from ..inference.pages import Mark, card, cards, colours_of, note, picture_or_reason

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


def gallery(
    hits: Sequence[Hit],
    read: Callable[[str], bytes],
    store: RegionStore,
    has_buttons: bool = False,
    by_likeness: bool = False,
) -> str:
    colours = colours_of(found["words"] for hit in hits for found in hit["boxes"])

    def item(rank: int, hit: Mapping[str, Any]) -> str:
        marks = [Mark(found["box"], found["words"], colours[found["words"]]) for found in hit["boxes"]]
        details = {name: value for name, value in hit.items() if name not in ("score", "match", "boxes", "path")}
        picture = picture_or_reason(read, hit["image"], marks, store.read(hit["image"], False).size)
        button = f'<button type="button" data-like="{escape(hit["image"])}">More like this</button>'
        return card(picture, f"{rank}. Match {hit['match']:.0%}", details, button * has_buttons)

    warning = verdict(hits, by_likeness)
    return (note(warning) if warning else "") + cards(item(rank, hit) for rank, hit in enumerate(hits, 1))
