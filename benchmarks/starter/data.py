"""The sample's rows and regions, and plain SigLIP 2's scores of them."""

import json
import tarfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from modeling_uniter import Extractor, RegionStore, extract_regions, load_extractor

Row = dict[str, Any]

SIGLIP = "SigLIP 2"


class Line(NamedTuple):
    test: str
    rows: int
    ours: float
    rival: str = ""
    theirs: float | None = None


class Data:
    def __init__(self, sample: Path, work: Path) -> None:
        self.sample, self.work = sample, work

    @cached_property
    def extractor(self) -> Extractor:
        return load_extractor("aligned")

    @cached_property
    def coco(self) -> dict[int, Row]:
        return {row["image_id"]: row for row in self.rows("coco/images.jsonl", None)}

    def rows(self, name: str, split: str | None = "val") -> list[Row]:
        rows = [json.loads(line) for line in (self.sample / name).read_text(encoding="utf-8").splitlines()]
        return rows if split is None else self.of_split(rows, split)

    def of_split(self, rows: Iterable[Row], split: str) -> list[Row]:
        """Rows that name a COCO photo by its id get its file and its split."""
        photos = ((row, self.coco.get(row.get("image_id", -1))) for row in rows)
        known = (
            row | {"image": photo["file_name"], "split": photo["split"]} if photo else row for row, photo in photos
        )
        return [row for row in known if row["split"] == split]

    def boxes(self, split: str) -> list[Row]:
        """COCO's, in the pixels of the stored photos."""

        def scaled(row: Row) -> Row:
            photo = self.coco[row["image_id"]]
            scales = torch.tensor([photo[side] / photo[f"original_{side}"] for side in ("width", "height")] * 2)
            return row | {"boxes": (torch.tensor(row["boxes_xyxy"]) * scales).tolist()}

        return list(map(scaled, self.rows("coco/boxes.jsonl", split)))

    def photos(self, corpus: str, rows: Sequence[Row]) -> list[Path]:
        folder, names = self.work / "photos" / corpus, {row["image"] for row in rows}
        for archive in (self.sample / corpus).glob("*.tar"):
            with tarfile.open(archive) as tar:
                wanted = [one for one in tar if one.name in names and not (folder / one.name).exists()]
                tar.extractall(folder, wanted, filter="data")
        return [folder / name for name in sorted(names)]

    def store(self, corpus: str, rows: Sequence[Row], boxes: Sequence[Row] | None = None) -> RegionStore:
        path = self.work / "stores" / (corpus if boxes is None else f"{corpus}-annotated")
        return extract_regions(self.photos(corpus, rows), path, self.extractor, boxes=boxes)

    def looks(self, store: RegionStore, images: Iterable[str]) -> torch.Tensor:
        """A store's first region is SigLIP's own vector of the photo."""
        return functional.normalize(torch.stack([store[image].features[0] for image in images]).float())

    def cosines(self, store: RegionStore, rows: Sequence[Row], column: str) -> torch.Tensor:
        texts = self.extractor.text_vectors([row[column] for row in rows])
        return (texts * self.looks(store, (row["image"] for row in rows))).sum(1)
