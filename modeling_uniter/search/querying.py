"""`uniter search` as a class."""

import logging
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from ..data.keys import find_key
from ..data.photo_sources import PhotoSources
from ..data.store import RegionStore
from ..data.table_photos import Photos
from ..inference.opening import Model
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..tasks.ranking import DEPTH
from .gallery import Gallery, Hit
from .index_files import REGIONS, Entry, Shelf, read_manifest
from .index_model import find_model

logger = logging.getLogger(__name__)

MOST_HITS = 1000
ALIGNED_DEPTH = 128  # a dual encoder puts photos of the right things first, but in no order of place or number


class SearchIndex:
    """A folder written by `build_index`, memory-mapped, with the model that made it.

    Args:
        path: The folder.
        model: Where that model is now, if it has moved, or the pair that `load_model` returns. Any other is refused.
    """

    def __init__(self, path: PathLike, model: Model | None = None) -> None:
        self.path, self._manifest = Path(path), read_manifest(Path(path))
        self._photos, self._texts = (Shelf(self.path, kind, self._manifest) for kind in ("photos", "texts"))
        if not len(self._photos) or self._manifest.get("refitting"):
            raise UserError(f"{path} is unfinished: its photos are not embedded yet. Run `uniter index` again.")
        self._store, self._model = RegionStore(self.path / REGIONS), find_model(self.path, self._manifest, model)
        self.report: dict[str, object] = {}  # what `build_index` removed and left out

    @property
    def num_photos(self) -> int:
        return len(self._photos)

    @property
    def num_texts(self) -> int:
        return len(self._texts)

    def search(
        self,
        text: str | None = None,
        image: object = None,
        *,
        top_k: int = 10,
        rerank: bool = True,
        html: PathLike | None = None,
        images: Photos | None = None,
    ) -> list[Hit]:
        """The photos that fit a text, or the texts that fit a photo, best first.

        A hit has `image`, `score`, and its table row's `text` and other columns.

        Args:
            text: A sentence.
            image: A photo, its `Regions`, or the key of an indexed photo.
            top_k: The number of hits.
            rerank: Let the joint model re-rank the shortlist, where the checkpoint gives it any weight.
            html: A file to write the hits to as a gallery.
            images: The folders or archives with the gallery's photos, if the index was made from a store.
        """
        if (text is None) == (image is None) or (text is not None and not (isinstance(text, str) and text.strip())):
            raise UserError("Give either one sentence as the text, or one photo.")
        if not 1 <= top_k <= MOST_HITS:
            raise UserError(f"The number of hits must be between 1 and {MOST_HITS}, not {top_k}.")
        if text is None and not self.num_texts:
            raise UserError(f"{self.path} has no texts for a photo to find. Add a table with `uniter index --data`.")
        gallery = None if html is None else Gallery(html, self._sources, images, self._manifest["sources"])
        model, key = self._model, self._key_of(image)
        depth = max(top_k, ALIGNED_DEPTH) if model.reranking.replaces else DEPTH
        if text is None:
            regions = self._regions_of(image) if key is None else self._store[key]
            scores, entries = self._shortlist(self._texts, model.photo_vector(regions), max(top_k, depth))
        else:
            scores, entries = self._shortlist(self._photos, model.text_vector(text), max(top_k, depth))
        if rerank and entries and model.reranking.weight:
            if text is None:
                joint = model.joint_scores([entry["text"] for entry in entries[:depth]], regions)
            else:
                joint = model.joint_scores(text, [self._store[entry["image"]] for entry in entries[:depth]])
            scores[:depth] = model.reranking(scores[:depth], joint)
        order = scores.argsort(descending=True, stable=True)[:top_k].tolist()
        hits = [_hit(entries[place], float(scores[place])) for place in order]
        if gallery:
            gallery.write(hits, text, key, None if key or isinstance(image, Regions) else image)
        return hits

    @cached_property
    def _sources(self) -> PhotoSources:
        return PhotoSources(self.path / REGIONS)

    def _shortlist(self, shelf: Shelf, query: torch.Tensor, count: int) -> tuple[torch.Tensor, Sequence[Entry]]:
        """The best rows whose photos have not been deleted."""
        depth = count
        while True:
            found = shelf.best(query, depth)
            deleted = set(self._sources.deleted({entry["image"] for _, entry in found}))
            kept = [(score, entry) for score, entry in found if entry["image"] not in deleted][:count]
            if len(kept) == count or len(found) < depth:
                break
            depth *= 4
        if deleted:
            logger.warning("Left out %d deleted photos. `uniter index` removes them for good.", len(deleted))
        return torch.tensor([score for score, _ in kept]), [entry for _, entry in kept]

    def _key_of(self, image: object) -> str | None:
        """A file of that name beats an indexed photo."""
        is_name = isinstance(image, str | os.PathLike) and not os.path.isfile(image)
        return find_key(image, self._store, f"There is no such file, and {self.path}") if is_name else None

    def _regions_of(self, image: object) -> Regions:
        regions = image if isinstance(image, Regions) else self._model.extractor()(image)
        self._model.processor(regions=regions)  # refuses another extractor's
        if regions.features.shape[1] != self._store.feature_size:
            raise UserError(f"The index takes features of width {self._store.feature_size}, and these have another.")
        return regions


def _hit(entry: Entry, score: float) -> Hit:
    """A column named like one of ours gets the prefix `table_`."""
    own = {name: value for name, value in entry.items() if name != "fields"} | {"score": score}
    return own | {f"table_{name}" if name in own else name: value for name, value in entry["fields"].items()}
