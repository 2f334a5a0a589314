"""An explanation as a picture: the numbered regions with their words, some words' regions lit, and the matrices."""

import logging
import math
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import font_manager, patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle

from ..processing.photo import Photo
from .pages import COLOURS

logger = logging.getLogger(__name__)

WIDTH, MAIN_WIDTH, COLUMNS, PIXELS = 13.0, 8.5, 3, (900, 900)
MOST_PANELS, MOST_LISTED, LONGEST_LABEL = 6, 24, 18
DIMMEST, TAG = 0.25, 0.045  # a tag's side, as a share of the photo's longer side
POINTER = "Words that the picture's font cannot draw are numbered. The page (--output FILE.html) shows them all."


def draw_explanation(
    photo: Photo,
    boxes: torch.Tensor,
    typed_words: Sequence[str],
    region_names: Sequence[str],
    matrices: Mapping[str, torch.Tensor],
    title: str,
    links: torch.Tensor,
) -> Figure:
    """`matrices` are W,K by their titles. `links` is W,K too, and is 0 where a word does not go with a region."""
    words, names = _labels(typed_words, "word "), _labels(region_names, "")
    lit = links.amax(1).argsort(descending=True, stable=True)[: min(MOST_PANELS, int(links.any(1).sum()))].sort().values
    tallness, rows = min(photo.size[1] / photo.size[0], 1.0), max(math.ceil(len(lit) / COLUMNS), 1)
    main = max(MAIN_WIDTH * tallness, 0.3 * min(len(names), MOST_LISTED)) + 0.5
    heights = [main, rows * (WIDTH / COLUMNS * tallness + 0.4), 0.24 * len(words) + 2.4]
    figure = Figure((WIDTH, sum(heights)), layout="constrained")
    top, middle, bottom = figure.subfigures(3, height_ratios=heights, squeeze=False).flat
    if not all(map(_can_draw, typed_words)):
        bottom.suptitle(POINTER)
        logger.warning(POINTER)
    scene = _Scene(photo, boxes)
    whole, legend = top.subplots(1, 2, width_ratios=[MAIN_WIDTH, WIDTH - MAIN_WIDTH])
    top.suptitle(title.replace("\n", ": "), fontsize=16)
    listed = links.amax(0).argsort(descending=True, stable=True)[:MOST_LISTED].sort().values.tolist()
    scene.draw(whole, listed, links.any(0).tolist())
    _list_regions(legend, listed, names, words, links)
    panels = middle.subplots(rows, COLUMNS, squeeze=False).ravel()
    for panel in panels:
        panel.set_axis_off()
    for panel, word in zip(panels, lit.tolist(), strict=False):
        regions = links[word].argsort(descending=True)[: min(int(links[word].count_nonzero()), MOST_LISTED)].tolist()
        scene.draw(panel, regions, [True] * len(boxes), links[word], scale=2)
        panel.set_title(words[word], fontsize=15, parse_math=False)
    _draw_matrices(bottom, matrices, words, names)
    return figure


class _Scene:
    def __init__(self, photo: Photo, boxes: torch.Tensor) -> None:
        image = photo.image.copy()
        image.thumbnail(PIXELS)
        self.pixels, self.size = np.asarray(image) / 255, image.size
        self.boxes = (boxes * torch.tensor(image.size * 2) / torch.tensor(photo.size * 2)).tolist()

    def draw(
        self, panel: Axes, regions: list[int], is_linked: list[bool], light: torch.Tensor | None = None, scale: int = 1
    ) -> None:
        """A region that no word goes with is dashed."""
        panel.imshow(self.pixels if light is None else self._lit(light), extent=(0, self.size[0], self.size[1], 0))
        panel.set_axis_off()
        edging, tags = [patheffects.withStroke(linewidth=4.5, foreground="black")], list[tuple[float, float]]()
        for region in regions:
            (x1, y1, x2, y2), colour = self.boxes[region], COLOURS[region % len(COLOURS)]
            style = {"linewidth": 2.5, "path_effects": edging} if is_linked[region] else {"linestyle": (0, (4, 3))}
            panel.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=colour, **style))
            tags.append(self._tag_place(region, tags, scale * TAG * max(self.size)))
            _tag(panel, *tags[-1], region)

    def _tag_place(self, region: int, taken: list[tuple[float, float]], side: float) -> tuple[float, float]:
        """The first corner, or middle of an edge, that is clear of the other tags."""
        x1, y1, x2, y2 = self.boxes[region]
        spots = np.array([(x, y) for y in (y1, y2, (y1 + y2) / 2) for x in (x1, x2, (x1 + x2) / 2)])
        spots = spots.clip(side / 2, np.array(self.size) - side / 2)
        room = np.abs(spots[:, None] - np.array([(-side, -side), *taken])).max(2).min(1)
        return tuple(spots[room.clip(max=side).argmax()])

    def _lit(self, weights: torch.Tensor) -> np.ndarray:
        light = np.zeros(self.pixels.shape[:2])
        for (x1, y1, x2, y2), weight in zip(self.boxes, (weights / weights.max()).tolist(), strict=True):
            inside = light[max(int(y1), 0) : math.ceil(y2), max(int(x1), 0) : math.ceil(x2)]
            np.maximum(inside, weight, out=inside)
        return self.pixels * (DIMMEST + (1 - DIMMEST) * light[..., None])


def _tag(panel: Axes, x: float, y: float, region: int) -> None:
    backing = {"facecolor": COLOURS[region % len(COLOURS)], "edgecolor": "black", "boxstyle": "round,pad=0.2"}
    panel.text(x, y, str(region + 1), fontsize=12, weight="bold", ha="center", va="center", bbox=backing, zorder=5)


def _list_regions(panel: Axes, regions: list[int], names: list[str], words: list[str], links: torch.Tensor) -> None:
    panel.set(xlim=(0, 1), ylim=(max(len(regions), 12) - 0.4, -0.6))
    panel.set_axis_off()
    for line, region in enumerate(regions):
        its_words = " ".join(word for word, link in zip(words, links[:, region], strict=True) if link)
        _tag(panel, 0.05, line, region)
        text: dict[str, Any] = {"fontsize": 13, "va": "center", "parse_math": False}
        panel.text(0.12, line, names[region].partition(" ")[2], **text)
        panel.text(0.5, line, textwrap.shorten(its_words, 20, placeholder="…"), weight="bold", **text)


def _draw_matrices(part: SubFigure, matrices: Mapping[str, torch.Tensor], words: list[str], names: list[str]) -> None:
    for panel, (title, matrix) in zip(part.subplots(1, 3), matrices.items(), strict=True):
        part.colorbar(panel.imshow(matrix.numpy(), aspect="auto", cmap="Oranges", vmin=0), pad=0.02)
        panel.set_title(title, fontsize=12)
        panel.set_yticks(range(len(words)), words, parse_math=False)
        step = math.ceil(len(names) / 20)
        turn = 90 if any(" " in name for name in names) or len(names) > 12 else 0
        panel.set_xticks(range(0, len(names), step), names[::step], parse_math=False, rotation=turn)


def _labels(texts: Sequence[str], numbered: str) -> list[str]:
    drawn = (text if _can_draw(text) else f"{numbered}{number}" for number, text in enumerate(texts, 1))
    return [label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…" for label in drawn]


def _can_draw(text: str) -> bool:
    """Matplotlib draws a box for a letter that its font lacks, and may reverse scripts that run right to left."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return all(font.get_char_index(ord(c)) and unicodedata.bidirectional(c) not in ("R", "AL") for c in text)
