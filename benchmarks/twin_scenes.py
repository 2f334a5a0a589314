"""Drawn scenes in groups of four that differ only in which shape has which colour or place.

    python benchmarks/twin_scenes.py FOLDER

Writes photos/, store/, captions.jsonl and an untrained bert/. No group of `val` or `tuning` is in `train`, whose
scenes are painted several times, and also have a caption for each shape.
"""

import json
import random
import sys
from itertools import combinations, permutations, product
from pathlib import Path

from modeling_uniter import extract_regions, load_extractor
from modeling_uniter.sentences.scenes import COLOURS, FORMS, PLACES, Scene, Shape, paint
from modeling_uniter.training.demo import save_tiny_bert

HELD_OUT_GROUPS = {"val": 40, "tuning": 30}
TRAINING_PAINTINGS = 4


def draw_twins(folder: Path) -> None:
    rng = random.Random(0)
    groups = list(product(*(combinations(kinds, 2) for kinds in (COLOURS, FORMS, PLACES))))
    rng.shuffle(groups)
    splits = [name for name, count in HELD_OUT_GROUPS.items() for _ in range(count)]
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, object]] = []
    for (colours, forms, places), split in zip(groups, splits + ["train"] * (len(groups) - len(splits)), strict=True):
        paintings = range(TRAINING_PAINTINGS if split == "train" else 1)
        for its_colours, its_places, _ in product(permutations(colours), permutations(places), paintings):
            scene = Scene(f"{len(rows):04d}.png", list(map(Shape, its_colours, forms, its_places)))
            paint(scene, rng).save(folder / "photos" / scene.key)
            captions = [" and ".join(map(str, shapes)) for shapes in permutations(scene.shapes)]
            captions += list(map(str, scene.shapes)) if split == "train" else []
            rows.append({"image": scene.key, "text": captions, "split": split})
    (folder / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    extract_regions(folder / "photos", folder / "store", load_extractor("pixels", cells=2))
    save_tiny_bert(folder, folder / "bert", layers=3)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draw_twins(Path(sys.argv[1]))
