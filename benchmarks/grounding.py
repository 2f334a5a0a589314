"""How often a word's top region is the object that it names, by the transport plan, by attention and by chance.

    python benchmarks/grounding.py MODEL TABLE STORE BOXES [--split val]

BOXES has each `image` with its `boxes` and their class `names`. A case is a caption that names a class in its photo, in
the singular or the regular plural. A region is right if its IoU with a box of that class is at least 0.5.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import torch
from PIL import Image
from torchvision.ops import box_iou

from modeling_uniter import RegionStore, explain, load_examples, load_model


def places_of(name: str, words: list[str]) -> list[int]:
    """The words of the first mention."""
    length = len(name.split())
    for start in range(len(words)):
        if re.fullmatch(f"{re.escape(name)}(s|es)?", " ".join(words[start : start + length]).lower()):
            return list(range(start, start + length))
    return []


def grounding(model: str, table: str, store: str, boxes: Path, split: str) -> dict[str, object]:
    objects: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for row in map(json.loads, boxes.read_text("utf-8").splitlines()):
        for name, box in zip(row["names"], row["boxes"], strict=True):
            objects[row["image"]][name].append(box)
    loaded, regions = load_model(model), RegionStore(store)
    examples = load_examples("retrieval", table, split=split)
    hits: dict[str, list[float]] = defaultdict(list)
    for key, text in zip(examples.values("image"), examples.values("text"), strict=True):
        if not any(name in text.lower() for name in objects[key]):
            continue
        found = explain(loaded, Image.new("RGB", regions[key].size), text, regions=regions[key])
        by_layer = {f"attention_layer_{n}": layer.mean(0) for n, layer in enumerate(found.words_to_regions, 1)}
        ways = {"transport_plan": found.plan, "attention": found.words_to_regions.mean((0, 1))} | by_layer
        for name, its_boxes in objects[key].items():
            if words := places_of(name, found.words):
                right = box_iou(found.boxes, torch.tensor(its_boxes, dtype=torch.float32)).amax(1) >= 0.5
                for way, weights in ways.items():
                    hits[way].append(float(right[weights[words].sum(0).argmax()]))
                hits["random_region"].append(float(right.float().mean()))
                hits["best_possible"].append(float(right.any()))
    return {"cases": len(hits["attention"])} | {way: 100 * sum(found) / len(found) for way, found in hits.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for argument in ("model", "table", "store"):
        parser.add_argument(argument)
    parser.add_argument("boxes", type=Path)
    parser.add_argument("--split", default="val")
    print(json.dumps(grounding(**vars(parser.parse_args())), indent=2))
