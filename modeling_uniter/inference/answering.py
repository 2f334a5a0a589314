"""A pipeline's work on one batch of rows, through its task's columns, collator and ranking."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..data.combined import DictionarySource
from ..data.examples import Examples
from ..data.store import RegionSource
from ..data.table_files import NumberedTable
from ..data.tables import Table
from ..model.shortlist import CONTRASTIVE_TEMPERATURE
from ..processing.processing_uniter import UniterProcessor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..tasks.registry import get_collator, get_task
from ..tasks.running import forward
from ..tasks.task import EVALUATION_TOKENS, Record, best_first
from ..tasks.vectors import embed_photos, embed_texts, score_pairs
from .photo_cache import PhotoCache
from .pipeline_inputs import DEPTHS, Row

CANDIDATES = "candidate_labels"


@dataclass
class Batch:
    """Rows by their number in the call, whose photos are keys of `regions`."""

    rows: dict[int, Row]
    regions: dict[str, Regions]


class Answering:
    def __init__(self, model: Any, processor: UniterProcessor, fills_masks: bool) -> None:
        self.model, self.task, self.fills_masks = model, get_task(model.task), fills_masks
        self.collator = get_collator(self.task.name, processor, model.config)
        self.photos = PhotoCache(processor)
        columns = [column.name for column in self.task.columns]
        self.paired = "images" in columns
        optional = ["boxes"] * (not self.paired) + [CANDIDATES] * (self.task.matches and not fills_masks)
        self.fields = {"image": int(self.paired), "text": 0}
        self.fields |= {name: depth for name, depth in DEPTHS.items() if name in (*columns, *optional)}
        self.fields |= {column.name: 0 for column in self.task.columns if column.name in self.task.input_targets}

    def read(self, rows: Mapping[int, Row], store: RegionSource | None) -> Batch:
        batch = Batch({}, {})
        for number, row in rows.items():
            needed = [c.name for c in self.task.columns if c.required and c.name in self.fields and c.name != "image"]
            if absent := [name for name in ("image", *needed) if name not in row and CANDIDATES not in row]:
                raise UserError(f"Example {number} needs `{absent[0]}`. The inputs are: {', '.join(self.fields)}.")
            if CANDIDATES in row and ("text" in row or "image" not in row):
                raise UserError(f"Example {number}: give `image` with either `text` or `{CANDIDATES}`.")
            if self.paired and not (isinstance(row["image"], list | tuple | np.ndarray) and len(row["image"]) == 2):
                raise UserError(f"Example {number}: this task takes two photos, as `images=[left, right]`.")
            photos = row["image"] if self.paired else [row["image"]]
            keys = [f"photo {place} of example {number}" for place in range(1, len(photos) + 1)]
            for key, photo in zip(keys, photos, strict=True):
                batch.regions[key] = self.photos.regions(photo, row.get("boxes"), store)
            cells = {name: value for name, value in row.items() if name not in ("image", "boxes")}
            batch.rows[number] = cells | ({"images": keys} if self.paired else {"image": keys[0]})
        return batch

    def answer(self, batch: Batch, top_k: int | None, hypothesis_template: str) -> list[Any]:
        results = {
            number: self._classify(number, row, batch, hypothesis_template)[:top_k]
            for number, row in batch.rows.items()
            if CANDIDATES in row
        }
        if rest := [(number, row) for number, row in batch.rows.items() if number not in results]:
            examples = self._examples(rest, batch)
            ranked = self._fill(examples, top_k) if self.fills_masks else self._rank(examples, top_k)
            results |= dict(zip(dict(rest), ranked, strict=True))
        return [results[number] for number in batch.rows]

    def _examples(self, rows: list[tuple[int, Row]], batch: Batch) -> Examples:
        columns = [replace(column, one_example_each=False) for column in self.task.columns]
        table = Table(NumberedTable("The input", rows)).read(columns)
        examples = self.task.prepare(Examples(self.task.name, table)).with_regions(DictionarySource(batch.regions))
        self.task.check(self.collator, examples, targets=False)
        return examples

    def _rank(self, examples: Examples, top_k: int | None) -> list[list[Record]]:
        logits = forward(self.model, self.collator.inputs(examples, np.arange(len(examples)))).logits.float().cpu()
        return [self.task.ranked(row, examples, index, self.model.config, top_k) for index, row in enumerate(logits)]

    def _classify(self, number: int, row: Row, batch: Batch, template: str) -> list[Record]:
        """Zero-shot: each label's sentence against the photo, by the score that search would rank them with."""
        labels = row[CANDIDATES]
        labels = [label.strip() for label in labels.split(",")] if isinstance(labels, str) else list(labels)
        if not labels or "{}" not in template:
            raise UserError(f"Give at least one of `{CANDIDATES}`, and a `hypothesis_template` that holds {{}}.")
        pairs = [(number, {"image": row["image"], "text": template.replace("{}", str(label))}) for label in labels]
        model, collator, examples = self.model, self.collator, self._examples(pairs, batch)
        weight, scores = 1.0, torch.zeros(len(labels))
        if model.has_shortlist:
            similarities = embed_texts(model, collator, examples) @ embed_photos(model, collator, examples)[0]
            weight = model.config.rerank_weight / CONTRASTIVE_TEMPERATURE
            scores = similarities / CONTRASTIVE_TEMPERATURE
        if weight:
            places = np.arange(len(labels))
            scores = scores + weight * score_pairs(model, collator, examples, places, 0 * places, EVALUATION_TOKENS)
        return [{"label": labels[place], "score": score} for place, score in best_first(scores.softmax(0), None)]

    def _fill(self, examples: Examples, top_k: int | None) -> list[Any]:
        tokenizer = self.collator.processor.tokenizer
        inputs = self.collator.inputs(examples, np.arange(len(examples)))
        masks = inputs["input_ids"] == tokenizer.mask_token_id
        if not masks.any(1).all():
            number = examples.values("row")[int(masks.any(1).int().argmin())]
            raise UserError(f"Example {number}: the text has no {tokenizer.mask_token} to fill.")
        shares = forward(self.model, inputs | {"objective": "mlm"}).logits.float().softmax(1).cpu()
        results: list[list[Any]] = [[] for _ in range(len(examples))]
        for (index, place), row in zip(masks.nonzero().tolist(), shares[:, : len(tokenizer)], strict=True):
            ids = inputs["input_ids"][index, : int(inputs["attention_mask"][index].sum())].tolist()
            results[index].append(
                [
                    {
                        "token_str": tokenizer.decode([token]).strip(),
                        "score": score,
                        "token": token,
                        "sequence": tokenizer.decode([*ids[1:place], token, *ids[place + 1 : -1]]).strip(),
                    }
                    for token, score in best_first(row, top_k)
                ]
            )
        return [by_mask[0] if len(by_mask) == 1 else by_mask for by_mask in results]
