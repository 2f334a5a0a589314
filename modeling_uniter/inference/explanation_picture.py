"""An explanation as a picture: each word's regions lit on the photo, above the three matrices."""

import logging
import math
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..processing.photo import Photo

logger = logging.getLogger(__name__)

WIDTH, COLUMNS, PANEL = 12.0, 8, (240, 240)
DIMMEST, AMBER = 0.25, "#ffb000"
LONGEST_LABEL = 18
POINTER = "Words that the picture's font cannot draw are numbered. The page (--output FILE.html) shows them all."


def draw_explanation(
    photo: Photo,
    boxes: torch.Tensor,
    typed_words: Sequence[str],
    region_names: Sequence[str],
    matrices: Mapping[str, torch.Tensor],
    shown: str,
) -> Figure:
    """`matrices` are W,K by their titles, and the one called `shown` lights the photos."""
    words, names = _labels(typed_words, "word "), _labels(region_names, "")
    width, height = photo.size
    rows = math.ceil((len(words) + 1) / COLUMNS)
    heights = [rows * (WIDTH / COLUMNS * min(height / width, 1.3) + 0.3) + 0.35, 0.2 * len(words) + 1.9]
    figure = Figure((WIDTH, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=heights, squeeze=False).flat
    if not all(map(_can_draw, typed_words)):
        bottom.suptitle(POINTER)
        logger.warning(POINTER)
    top.suptitle(shown.replace("\n", ": ") + ", with each word's regions lit")
    _draw_photos(top.subplots(rows, COLUMNS, squeeze=False).ravel(), photo, boxes, words, matrices[shown])
    for panel, (title, matrix) in zip(bottom.subplots(1, 3), matrices.items(), strict=True):
        bottom.colorbar(panel.imshow(matrix, aspect="auto", cmap="Oranges", vmin=0), pad=0.02)
        panel.set_title(title, fontsize=11)
        panel.set_yticks(range(len(words)), words, parse_math=False)
        step = math.ceil(len(names) / 20)
        turn = 90 if any(" " in name for name in names) or len(names) > 12 else 0
        panel.set_xticks(range(0, len(names), step), names[::step], parse_math=False, rotation=turn)
        panel.set_xlabel("region")
    return figure


def _draw_photos(
    panels: np.ndarray, whole: Photo, corners: torch.Tensor, words: Sequence[str], matrix: torch.Tensor
) -> None:
    photo = whole.image.copy()
    photo.thumbnail(PANEL)
    pixels = np.asarray(photo) / 255
    boxes = (corners * torch.tensor(photo.size * 2) / torch.tensor(whole.size * 2)).tolist()

    def outline(panel: Axes, region: int, colour: str, thickness: float) -> None:
        x1, y1, x2, y2 = boxes[region]
        panel.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=colour, linewidth=thickness))
        backing = {"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
        panel.text(x1, y1, f" {region + 1}", color="white", fontsize=7, va="top", bbox=backing, clip_on=True)

    for panel in panels:
        panel.set_axis_off()
    extent = (0, photo.width, photo.height, 0)
    panels[0].imshow(pixels, extent=extent)
    panels[0].set_title("Regions", fontsize=11, style="italic")
    for region in range(len(boxes)):
        outline(panels[0], region, "white", 0.6)
    for panel, word, weights in zip(panels[1:], words, matrix, strict=False):
        light = np.zeros(pixels.shape[:2])
        for (x1, y1, x2, y2), weight in zip(boxes, (weights / weights.max().clamp(min=1e-12)).tolist(), strict=True):
            light[max(int(y1), 0) : math.ceil(y2), max(int(x1), 0) : math.ceil(x2)] += weight
        light /= max(light.max(), 1e-12)
        panel.imshow(pixels * (DIMMEST + (1 - DIMMEST) * light[..., None]), extent=extent)
        panel.set_title(word, fontsize=11, parse_math=False)
        outline(panel, int(weights.argmax()), AMBER, 2)


def _labels(texts: Sequence[str], numbered: str) -> list[str]:
    drawn = (text if _can_draw(text) else f"{numbered}{number}" for number, text in enumerate(texts, 1))
    return [label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…" for label in drawn]


def _can_draw(text: str) -> bool:
    """Matplotlib draws a box for a letter that its font lacks, and may reverse scripts that run right to left."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return all(font.get_char_index(ord(c)) and unicodedata.bidirectional(c) not in ("R", "AL") for c in text)
