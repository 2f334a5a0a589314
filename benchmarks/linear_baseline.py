"""The baseline to beat at retrieval: two linear maps on frozen sentence vectors and pooled regions.

python benchmarks/linear_baseline.py TABLE STORE [--train-split train] [--split val] [--seeds 0 1 2]
"""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from modeling_uniter import Regions, load_examples
from modeling_uniter.tasks.recall import recalls

SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, TEMPERATURE, DROPOUT, CLASS_WEIGHT = 600, 512, 0.05, 0.5, 6


@torch.no_grad()
def sentence_vectors(texts: list[str]) -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(SENTENCE_MODEL), AutoModel.from_pretrained(SENTENCE_MODEL)
    vectors = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor([len(text) for text in texts]).argsort().split(128):
        inputs = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        vectors[rows] = (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
    return functional.normalize(vectors)


def photo_vector(regions: Regions, mean: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
    """The first region, which is the whole photo, joined with the mean of the others."""
    rows = (regions.features.float() - mean) / spread
    if regions.class_probs is not None:
        probs = regions.class_probs[1:].float()
        rows = torch.cat([rows, CLASS_WEIGHT * torch.cat([probs.amax(0, keepdim=True), probs])], 1)
    return torch.cat([rows[0], rows[1:].mean(0)])


def fit(texts: torch.Tensor, photos: torch.Tensor, photo_of_text: torch.Tensor) -> tuple[nn.Linear, nn.Linear]:
    text_map, photo_map = nn.Linear(texts.shape[1], texts.shape[1]), nn.Linear(photos.shape[1], texts.shape[1])
    text_map.load_state_dict({"weight": torch.eye(texts.shape[1]), "bias": -texts.mean(0)})
    groups = [{"params": photo_map.parameters(), "lr": 2e-3}, {"params": text_map.parameters(), "lr": 3e-4}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    order, counts = photo_of_text.argsort(), photo_of_text.bincount()
    for _ in range(STEPS):
        chosen = torch.randperm(len(photos))[:BATCH]
        rows = order[(counts.cumsum(0) - counts)[chosen] + (torch.rand(len(chosen)) * counts[chosen]).long()]
        logits = cosines(text_map(texts[rows]), photo_map(functional.dropout(photos[chosen], DROPOUT))) / TEMPERATURE
        own = torch.arange(len(chosen))
        ((functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)) / 2).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return text_map, photo_map


def cosines(texts: torch.Tensor, photos: torch.Tensor) -> torch.Tensor:
    return functional.normalize(texts) @ functional.normalize(photos).T


def linear_baseline(table: str, store: str, train_split: str, split: str, seeds: Sequence[int]) -> dict[str, Any]:
    """The recalls, averaged over the seeds, and each seed's mean recall."""
    parts = [load_examples("retrieval", table, store, split=name) for name in (train_split, split)]
    regions = [part.read_photos(range(len(part.keys)), class_probs=True) for part in parts]
    spread, mean = torch.std_mean(torch.cat([photo.features for photo in regions[0]]).float(), 0)
    photos = [torch.stack([photo_vector(photo, mean, spread.clamp(min=1e-3)) for photo in part]) for part in regions]
    texts = [sentence_vectors(part.values("text")) for part in parts]
    runs = []
    for seed in seeds:
        torch.manual_seed(seed)
        text_map, photo_map = fit(texts[0], photos[0], torch.tensor(parts[0].photos[:, 0]).long())
        runs.append(recalls(cosines(text_map(texts[1]), photo_map(photos[1])).detach().numpy(), parts[1].photos[:, 0]))
    means = {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}
    return means | {"seeds": [run["mean_recall"] for run in runs]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("store")
    parser.add_argument("--train-split", default="train")
    parser.add_argument("--split", default="val")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    print(json.dumps(linear_baseline(**vars(parser.parse_args())), indent=2))
