"""Drawn scenes of coloured shapes, with a table for every task: data that needs no download."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from ..runtime.errors import UserError
from ..runtime.files import PathLike, replacing

CELL = 32
COLOURS = {
    "red": (230, 30, 30),
    "green": (30, 200, 30),
    "blue": (40, 60, 240),
    "yellow": (240, 230, 30),
    "purple": (200, 40, 220),
    "white": (245, 245, 245),
}
FORMS = ("circle", "square", "triangle")
PLACES = ("top left", "top right", "bottom left", "bottom right")
UNSEEN_QUALITIES = ("heavy", "warm", "old")
VALIDATION_SHARE = 0.2

Row = dict[str, Any]


class Shape(NamedTuple):
    colour: str
    form: str
    place: str

    @property
    def box(self) -> list[int]:
        row, column = divmod(PLACES.index(self.place), 2)
        return [column * CELL, row * CELL, (column + 1) * CELL, (row + 1) * CELL]

    def __str__(self) -> str:
        return f"a {self.colour} {self.form} at the {self.place}"


class Scene(NamedTuple):
    key: str
    shapes: list[Shape]

    def absent_colours(self) -> list[str]:
        return [colour for colour in COLOURS if all(shape.colour != colour for shape in self.shapes)]


def draw_scenes(output_dir: PathLike, count: int = 500, seed: int = 0) -> Path:
    """Write `photos/`, and `TASK.jsonl` for every task with a `split` column of train and validation.

    A scene has two shapes in its 2 × 2 cells, so `load_extractor("pixels", cells=2)` suits it.
    """
    if count < 10:
        raise UserError(f"Draw at least 10 scenes, not {count}.")
    folder, rng = Path(output_dir), random.Random(seed)
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    scenes = []
    for index in range(count):
        shapes = zip(*(rng.sample(list(kinds), 2) for kinds in (COLOURS, FORMS, PLACES)), strict=True)
        scenes.append(Scene(f"{index:05d}.png", [Shape(*shape) for shape in shapes]))
        paint(scenes[-1], rng).save(folder / "photos" / scenes[-1].key)

    held_out = round(count * VALIDATION_SHARE)
    tables: dict[str, list[Row]] = {}
    for split, part in (("train", scenes[held_out:]), ("validation", scenes[:held_out])):
        for scene, other in zip(part, [*part[1:], part[0]], strict=True):
            for task, row in _rows(scene, other, rng):
                photo = {} if "images" in row else {"image": scene.key}
                tables.setdefault(task, []).append(photo | row | {"split": split})
    tables |= {"retrieval": tables["pretrain"], "vcr-pretrain": tables["vcr"]}
    for task, rows in tables.items():
        with replacing(folder / f"{task}.jsonl") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in rows)
    return folder


def paint(scene: Scene, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (2 * CELL, 2 * CELL))
    canvas = ImageDraw.Draw(image)
    for shape in scene.shapes:
        x1, y1, x2, y2 = (edge + side * rng.randint(2, 4) for edge, side in zip(shape.box, (1, 1, -1, -1), strict=True))
        if shape.form == "triangle":
            canvas.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], COLOURS[shape.colour])
        else:
            (canvas.ellipse if shape.form == "circle" else canvas.rectangle)((x1, y1, x2, y2), COLOURS[shape.colour])
    return image


def _rows(scene: Scene, other: Scene, rng: random.Random) -> Iterator[tuple[str, Row]]:
    def choices(right: str, wrong: list[str]) -> tuple[list[str], int]:
        options = rng.sample([right, *rng.sample(wrong, 3)], 4)
        return options, options.index(right)

    yield "pretrain", {"text": " and ".join(map(str, scene.shapes))}
    for shape, neighbour in zip(scene.shapes, reversed(scene.shapes), strict=True):
        question = f"what colour is the {shape.form}"
        yield "vqa", {"text": question, "answers": shape.colour}
        yield "classification", {"text": f"the {shape.colour} one", "label": shape.place}
        yield "referring", {"text": f"the {shape.colour} {shape.form}", "box": shape.box}
        colours, label = choices(shape.colour, scene.absent_colours())
        asked = {"text": question, "choices": colours, "label": label}
        yield "multiple-choice", asked
        others, right = choices(neighbour.colour, scene.absent_colours())
        yield "vcr", asked | {"rationales": [f"the other one is {other}" for other in others], "rationale_label": right}
        absent = rng.choice(scene.absent_colours())
        qualities = {"entailment": shape.colour, "contradiction": absent, "neutral": rng.choice(UNSEEN_QUALITIES)}
        for verdict, quality in qualities.items():
            yield "entailment", {"text": f"something is {quality}", "label": verdict}
        for is_true, colour in ((True, shape.colour), (False, absent)):
            pair = {"images": [scene.key, other.key], "label": is_true}
            yield "nlvr2", pair | {"text": f"something in the first picture is {colour}"}
