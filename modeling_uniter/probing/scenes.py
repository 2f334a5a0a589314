"""Drawn scenes with a table for each probe: data that needs no download."""

import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw
from pydantic import Field

from ..runtime.files import OwnedFolder, PathLike, json_text
from ..runtime.options import typed
from ..sentences.scenes import COLOURS, FORMS, VALIDATION_SHARE

CELL = 64
SIZES = {"small": (28, 36), "large": (50, 60)}


def draw_probe_scenes(output_dir: PathLike, count: int = 200, seed: int = 0) -> Path:
    """Write `photos/`, `groups.json`, and `PROBE.jsonl` for each probe with a `split` column of train and validation.

    A scene has one to three shapes. Each has a name, a colour and a size, and two parts: a top and a darker bottom.

    Args:
        output_dir: The folder to write to.
        count: How many scenes to draw, at least 10.
        seed: Another seed gives other scenes.
    """
    folder = OwnedFolder(output_dir, "probe scenes")
    with folder.draft() as draft:
        _draw(draft, typed("count", count, Annotated[int, Field(ge=10)]), random.Random(seed))
        folder.install(draft, stale=folder.recorded_files())
    return folder.path


def _draw(folder: Path, count: int, rng: random.Random) -> None:
    (folder / "photos").mkdir()
    tables: dict[str, list[object]] = defaultdict(list)
    for index in range(count):
        pixels = np.zeros((2 * CELL, 2 * CELL, 3), np.uint8)
        photo = {"image": f"{index:05d}.png", "split": "validation" if index < count * VALIDATION_SHARE else "train"}
        for cell in rng.sample(range(4), rng.randint(1, 3)):
            form, colour, size = (rng.choice(list(kinds)) for kinds in (FORMS, COLOURS, SIZES))
            side = rng.randint(*SIZES[size])
            x, y = (corner * CELL + rng.randint(0, CELL - side) for corner in divmod(cell, 2))
            mask, located = _shape(form, x, y, side), photo | {"box": [x, y, x + side, y + side]}
            is_top = np.arange(2 * CELL)[:, None] < y + side / 2
            for part, area, light in (("top", mask & is_top, 1), ("bottom", mask & ~is_top, 0.6)):
                pixels[area] = np.multiply(COLOURS[colour], light)
                tables["parts"].append(photo | {"label": f"{form} {part}", "mask": _runs(area)})
            tables["objects"].append(located | {"label": form})
            tables["instances"].append(located | {"label": form, "mask": _runs(mask)})
            wrong = [*rng.sample([other for other in COLOURS if other != colour], 3), *(set(SIZES) - {size})]
            tables["attributes"].append(located | {"positive_attributes": [colour, size], "negative_attributes": wrong})
        Image.fromarray(pixels).save(folder / "photos" / photo["image"])
    for probe, rows in tables.items():
        (folder / f"{probe}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8", newline="")
    (folder / "groups.json").write_text(json_text({"color": list(COLOURS), "size": list(SIZES)}), "utf-8", newline="")


def _shape(form: str, x: int, y: int, side: int) -> np.ndarray:
    image = Image.new("1", (2 * CELL, 2 * CELL))
    canvas, right, bottom = ImageDraw.Draw(image), x + side - 1, y + side - 1
    if form == "triangle":
        canvas.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], 1)
    else:
        (canvas.ellipse if form == "circle" else canvas.rectangle)((x, y, right, bottom), 1)
    return np.array(image, np.uint8) > 0


def _runs(mask: np.ndarray) -> dict[str, list[int]]:
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}
