"""Masks as COCO writes them: polygons in pixels, or run lengths."""

import ast
import json
from collections.abc import Mapping
from types import ModuleType
from typing import TypedDict

import numpy as np
from PIL import Image

from ..data.columns import as_list, parse_count, parse_number
from ..processing.photo import Size
from ..runtime.errors import UserError, extra_module

LONGEST_SIDE = 100_000
_EXPECTED = 'expected polygons, such as [[x1, y1, x2, y2, x3, y3]], or COCO\'s {"size": [height, width], "counts": …}'


class Runs(TypedDict):
    size: list[int]  # height, width
    counts: list[int]


Mask = Runs | list[list[float]]


def coco_masks() -> ModuleType:
    return extra_module("pycocotools.mask", "probing")


def parse_mask(cell: object) -> str:
    """Checked here, where the row is known, since pycocotools trusts its input. Kept as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        try:
            cell = ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(_EXPECTED) from None
    if isinstance(cell, Mapping):
        return json.dumps(_checked_runs(cell))
    if (polygons := as_list(cell)) is None:
        raise UserError(_EXPECTED)
    if polygons and as_list(polygons[0]) is None:
        polygons = [polygons]
    outlines = [[parse_number(value) for value in as_list(polygon) or []] for polygon in polygons]
    if any(len(outline) % 2 or max(map(abs, outline), default=0) > LONGEST_SIDE for outline in outlines):
        raise UserError(_EXPECTED)
    return json.dumps([outline for outline in outlines if len(outline) >= 6])  # fewer points enclose nothing


def _checked_runs(cell: Mapping[str, object]) -> Runs:
    size, counts = list(map(parse_count, as_list(cell.get("size")) or [])), cell.get("counts")
    counts = counts.decode("ascii") if isinstance(counts, bytes) else counts
    runs = _expand(counts) if isinstance(counts, str) else list(map(parse_count, as_list(counts) or []))
    if len(size) != 2 or not runs:
        raise UserError(_EXPECTED)
    if min(runs) < 0 or sum(runs) != size[0] * size[1]:
        raise UserError(f"its runs do not cover the {size[0]} × {size[1]} pixels of its size")
    return {"size": size, "counts": runs}


def _expand(text: str) -> list[int]:
    """COCO's compressed runs: five bits a character and, from the fourth on, differences from two before."""
    runs: list[int] = []
    value = shift = 0
    for bits in (ord(character) - 48 for character in text):
        value, shift = value | (bits & 31) << shift, shift + 5
        if not 0 <= bits < 64 or shift > 40:
            raise UserError(_EXPECTED)
        if not bits & 32:
            runs.append(value - (1 << shift if bits & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def require_fit(mask: Mask, photo: Size, where: str) -> None:
    if isinstance(mask, dict):
        fits = tuple(mask["size"][::-1]) == photo
    else:  # published outlines overshoot a little
        fits = all((np.abs(np.reshape(outline, (-1, 2)) / photo - 0.5) <= 0.6).all() for outline in mask)
    if not fits:
        raise UserError(
            f"{where}: The mask does not fit its {photo[0]}×{photo[1]} photo. Give it in that photo's pixels."
        )


def draw_mask(mask: Mask, photo: Size, canvas: Size) -> np.ndarray:
    """Booleans, rows by columns, of the photo squeezed to `canvas`."""
    if isinstance(mask, dict):
        pixels = (np.arange(len(mask["counts"])) % 2 == 1).repeat(mask["counts"]).reshape(photo).T
        return np.array(Image.fromarray(pixels).resize(canvas, Image.Resampling.NEAREST))
    if not mask:
        return np.zeros(canvas[::-1], bool)
    outlines = [(np.reshape(outline, (-1, 2)) * canvas / photo).ravel().tolist() for outline in mask]
    tools = coco_masks()
    return tools.decode(tools.merge(tools.frPyObjects(outlines, *canvas[::-1]))).astype(bool, order="C")


def encode_mask(pixels: np.ndarray) -> dict[str, object]:
    runs = coco_masks().encode(np.asfortranarray(pixels, np.uint8))
    return runs | {"counts": runs["counts"].decode()}
