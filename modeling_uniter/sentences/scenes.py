"""Drawn scenes of coloured shapes, with a table for every task: data that needs no download."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ..runtime.errors import UserError
from ..runtime.files import OwnedFolder, PathLike, digest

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
MOST_SCENES = 1_000_000  # of about seven million different ones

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

    Args:
        output_dir: The folder to write to. An earlier drawing there is replaced.
        count: The number of scenes, of which a fifth are for validation.
        seed: The same seed draws the same scenes.
    """
    if not 10 <= count <= MOST_SCENES:
        raise UserError(f"Draw from 10 to {MOST_SCENES:,} scenes, not {count}.")
    output, rng = OwnedFolder(output_dir, "scenes"), random.Random(seed)
    with output.draft() as draft:
        for task, rows in _tables(_draw_photos(draft / "photos", count, rng), rng).items():
            (draft / f"{task}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8", newline="")
        output.install(draft, stale=output.recorded_files())
    return Path(output_dir)


def _draw_photos(folder: Path, count: int, rng: random.Random) -> list[Scene]:
    """No two are alike, so none can be in both splits."""
    folder.mkdir()
    scenes: dict[str, Scene] = {}
    while len(scenes) < count:
        shapes = zip(*(rng.sample(list(kinds), 2) for kinds in (COLOURS, FORMS, PLACES)), strict=True)
        scene = Scene(f"{len(scenes):05d}.png", [Shape(*shape) for shape in shapes])
        picture = paint(scene, rng)
        if scenes.setdefault(digest(np.asarray(picture)), scene) is scene:
            picture.save(folder / scene.key)
    return list(scenes.values())


def _tables(scenes: list[Scene], rng: random.Random) -> dict[str, list[Row]]:
    held_out = round(len(scenes) * VALIDATION_SHARE)
    tables: dict[str, list[Row]] = {}
    for split, part in (("train", scenes[held_out:]), ("validation", scenes[:held_out])):
        for scene, other in zip(part, [*part[1:], part[0]], strict=True):
            for task, row in _rows(scene, other, rng):
                photo = {} if "images" in row else {"image": scene.key}
                tables.setdefault(task, []).append(photo | row | {"split": split})
    return tables | {"retrieval": tables["pretrain"], "vcr-pretrain": tables["vcr"]}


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
        wrong = random.Random(f"{scene.key} {shape}").choice(scene.absent_colours())
        yield "foils", {"text": str(shape), "foil": str(shape._replace(colour=wrong))}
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
