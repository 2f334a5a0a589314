"""What the paper's objectives taught: masked nouns, and the transport plan."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torchvision.ops import box_iou

from modeling_uniter import RegionStore, load_model, word_region_alignment
from modeling_uniter.tasks.referring import RIGHT_IOU

from .data import Data, Line, Row


def nouns(data: Data, split: str) -> list[Row]:
    """Each word of a caption that is the class of one of its photo's annotated `boxes`."""
    notes = json.loads((data.sample / "coco/captions.json").read_text(encoding="utf-8"))["annotations"]
    annotated, found = {row["image"]: row for row in data.boxes(split)}, []
    for row in data.of_split(notes, split):
        photo, text = annotated.get(row["image"], {"names": []}), row["caption"].lower().strip()
        for word in re.finditer(r"\w+", text):
            if boxes := [photo["boxes"][place] for place, name in enumerate(photo["names"]) if name == word[0]]:
                found.append(
                    {"image": row["image"], "text": text, "span": word.span(), "noun": word[0], "boxes": boxes}
                )
    return found


def objectives(data: Data) -> Iterator[Line]:
    rows = nouns(data, "val")
    return objective_lines(data, "starter", rows, data.store("coco", rows))


@torch.no_grad()
def objective_lines(data: Data, model: str | Path, rows: list[Row], store: RegionStore) -> Iterator[Line]:
    network, processor = load_model(model, "pretrain")
    others = random.Random(0).sample([row["image"] for row in rows], len(rows))
    filled, named, placed, by_cosine = [], [], [], []
    for row, other in zip(rows, others, strict=True):
        (start, end), photo = row["span"], store[row["image"]]
        if len(processor.tokenizer.tokenize(row["noun"])) == 1:
            masked = f"{row['text'][:start]}[MASK]{row['text'][end:]}"
            logits = network(**processor(text=[masked] * 2, regions=[photo, store[other]]), objective="mlm").logits
            filled.append([processor.tokenizer.decode(word) == row["noun"] for word in logits.argmax(1)])
        encoded = network.uniter(**processor(text=row["text"], regions=photo))
        plan = word_region_alignment(encoded.text_hidden_state, encoded.region_hidden_state).plan[0]
        top = int(plan[processor.tokenizer(row["text"]).char_to_token(start)].argmax())
        nearest = int(
            (functional.normalize(photo.features.float()) @ data.extractor.text_vectors([row["noun"]])[0]).argmax()
        )
        overlaps = box_iou(photo.boxes, torch.tensor(row["boxes"])).amax(1)
        named.append(photo.objects is not None and photo.objects[top] == row["noun"])
        placed.append(bool(overlaps[top] > RIGHT_IOU))
        by_cosine.append(bool(overlaps[nearest] > RIGHT_IOU))
    own, with_another = (100 * np.mean(filled, 0)).tolist()
    yield Line("A masked noun of a caption, filled in", len(filled), own, "The same with another photo", with_another)
    test, rival = "A noun's top region by the transport plan is its thing", "The region nearest by SigLIP 2"
    yield Line(test, len(rows), 100 * float(np.mean(placed)), rival, 100 * float(np.mean(by_cosine)))
    yield Line("The same by the detector's name for the region", len(rows), 100 * float(np.mean(named)))
