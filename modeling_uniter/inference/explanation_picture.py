"""An explanation as a picture: each word's regions lit on the photo, above the three matrices."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from .explanation import Explanation

WIDTH, COLUMNS, PANEL = 12.0, 8, (240, 240)
DIMMEST, AMBER = 0.25, "#ffb000"
LONGEST_LABEL = 18


def draw_explanation(explanation: "Explanation") -> Any:
    from matplotlib.figure import Figure

    layer, head = explanation.layer, explanation.head
    chosen = tuple(slice(None) if number is None else slice(number - 1, number) for number in (layer, head))
    scope = f"{f'layer {layer}' if layer else 'all layers'}, {f'head {head}' if head else 'all heads'}"
    matrices = {
        "Transport plan": explanation.plan,
        f"Attention from words to regions\n{scope}": explanation.words_to_regions[chosen].mean((0, 1)),
        f"Attention from regions to words\n{scope}": explanation.regions_to_words[chosen].mean((0, 1)).T,
    }
    words, (width, height) = explanation.words, explanation.photo.size
    rows = math.ceil((len(words) + 1) / COLUMNS)
    heights = [rows * (WIDTH / COLUMNS * min(height / width, 1.3) + 0.3) + 0.35, 0.2 * len(words) + 1.9]
    figure: Any = Figure((WIDTH, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=heights)
    shown = list(matrices)[bool(layer or head)]
    top.suptitle(shown.replace("\n", ": ") + ", with each word's regions lit")
    _draw_photos(top.subplots(rows, COLUMNS, squeeze=False).ravel(), explanation, matrices[shown])
    for panel, (title, matrix) in zip(bottom.subplots(1, 3), matrices.items(), strict=True):
        bottom.colorbar(panel.imshow(matrix, aspect="auto", cmap="Oranges", vmin=0), pad=0.02)
        panel.set_title(title, fontsize=11)
        panel.set_yticks(range(len(words)), map(_short, words), parse_math=False)
        names, step = explanation.region_names, math.ceil(len(explanation.region_names) / 20)
        turn = 90 if any(" " in name for name in names) or len(names) > 12 else 0
        panel.set_xticks(range(0, len(names), step), map(_short, names[::step]), parse_math=False, rotation=turn)
        panel.set_xlabel("region")
    return figure


def _draw_photos(panels: np.ndarray, explanation: "Explanation", matrix: torch.Tensor) -> None:
    from matplotlib.patches import Rectangle

    photo = explanation.photo.copy()
    photo.thumbnail(PANEL)
    pixels = np.asarray(photo) / 255
    boxes = (explanation.boxes * torch.tensor(photo.size * 2) / torch.tensor(explanation.photo.size * 2)).tolist()

    def outline(panel: Any, region: int, colour: str, thickness: float) -> None:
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
    for panel, word, weights in zip(panels[1:], explanation.words, matrix, strict=False):
        light = np.zeros(pixels.shape[:2])
        for (x1, y1, x2, y2), weight in zip(boxes, (weights / weights.max().clamp(min=1e-12)).tolist(), strict=True):
            light[max(int(y1), 0) : math.ceil(y2), max(int(x1), 0) : math.ceil(x2)] += weight
        light /= max(light.max(), 1e-12)
        panel.imshow(pixels * (DIMMEST + (1 - DIMMEST) * light[..., None]), extent=extent)
        panel.set_title(_short(word), fontsize=11, parse_math=False)
        outline(panel, int(weights.argmax()), AMBER, 2)


def _short(label: str) -> str:
    return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
