"""`uniter search` as a class."""

import os
from pathlib import Path
from typing import Any

import torch

from ..data.photos import image_key
from ..data.store import RegionStore
from ..inference.opening import Model, on_device
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..tasks.reranking import DEPTH
from ..tasks.running import on_device as inputs_on_device
from ..tasks.vectors import embed_regions, joint_scores
from .gallery import write_gallery
from .index_files import FITTED_MODEL, REGIONS, Shelf, probe, read_manifest, same_answers

Hit = dict[str, Any]
MOST_HITS = 1000


class SearchIndex:
    """A folder written by `build_index`, memory-mapped, with the model that made it.

    Args:
        model: Where that model is now, if it has moved, or the pair that `load_model` returns. Any other is refused.
    """

    def __init__(self, path: PathLike, model: Model | None = None) -> None:
        self.path = Path(path)
        manifest = read_manifest(self.path)
        self._photos, self._texts = (Shelf(self.path, kind, manifest[kind]) for kind in ("photos", "texts"))
        if not len(self._photos):
            raise UserError(f"{path} is unfinished: it has no photos yet. Run `uniter index` again.")
        self._store, self._sources = RegionStore(self.path / REGIONS), manifest["sources"]
        is_fitted = manifest["model"] == FITTED_MODEL
        own = self.path / FITTED_MODEL if is_fitted else manifest["model"]
        if model is None and os.path.isabs(own) and not os.path.exists(own):
            raise FileNotFoundError(f"{path} was made with {own}, which is gone. Give its new place with --model.")
        self._model, self._processor = on_device(own if model is None else model, "retrieval")
        found = probe(self._model.eval())
        if is_fitted and not self._model.has_shortlist and same_answers(found, manifest["probe"]):
            self._model, self._processor = on_device(own, "retrieval")  # the same weights, with their shortlist
            found = probe(self._model)
        if not same_answers(manifest["probe"], found):
            raise UserError(
                f"{path} was made with another model, so this one's queries would mean nothing in it. Give the model "
                f"that was at {own} with --model, or index the photos again in a new folder."
            )

    @property
    def num_photos(self) -> int:
        return len(self._photos)

    @property
    def num_texts(self) -> int:
        return len(self._texts)

    @torch.no_grad()
    def search(
        self,
        text: str | None = None,
        image: Any = None,
        *,
        top_k: int = 10,
        rerank: bool = True,
        html: PathLike | None = None,
        images: Any = None,
    ) -> list[Hit]:
        """The photos that fit a text, or the texts that fit a photo, best first.

        A hit has `image`, `score`, and its table row's `text` and other columns.

        Args:
            image: A photo, its `Regions`, or the key of an indexed photo.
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
        model, key = self._model, self._key_of(image)
        if text is None:
            regions = self._regions_of(image, key)
            found = self._texts.best(embed_regions(model, [regions])[0].cpu(), max(top_k, DEPTH))
        else:
            found = self._photos.best(model.text_vectors(self._inputs(text))[0].cpu(), max(top_k, DEPTH))
        scores = torch.tensor([score for score, _ in found])
        if rerank and model.config.rerank_weight:
            leaders = [entry for _, entry in found[:DEPTH]]
            if text is None:
                joint = joint_scores(model, self._inputs([entry["text"] for entry in leaders], regions))
            else:
                joint = joint_scores(model, self._inputs(text, [self._store[entry["image"]] for entry in leaders]))
            scores[:DEPTH] += model.config.rerank_weight * (joint - joint.min()).cpu()
        order = scores.argsort(descending=True, stable=True)[:top_k].tolist()
        hits = [_hit(found[place][1], float(scores[place])) for place in order]
        if html is not None:
            write_gallery(html, hits, text, key or image, images, self._sources)
        return hits

    def _inputs(self, text: Any, regions: Any = None) -> dict[str, Any]:
        limit = self._model.config.max_position_embeddings
        return inputs_on_device(self._model, self._processor(text=text, regions=regions, max_length=limit))

    def _key_of(self, image: Any) -> str | None:
        """A file of that name beats an indexed photo."""
        is_name = isinstance(image, str | os.PathLike) and not os.path.isfile(image)
        if is_name and image_key(str(image)) not in self._store:
            raise FileNotFoundError(f"'{image}' is neither a file nor the key of a photo in {self.path}.")
        return image_key(str(image)) if is_name else None

    def _regions_of(self, image: Any, key: str | None) -> Regions:
        if key is not None:
            return self._store[key]
        regions = image if isinstance(image, Regions) else self._processor.get_extractor()(image)
        self._processor(regions=regions)  # refuses another extractor's
        if regions.features.shape[1] != self._store.feature_size:
            raise UserError(f"The index takes features of width {self._store.feature_size}, and these have another.")
        return regions


def _hit(entry: dict[str, Any], score: float) -> Hit:
    """A column named like one of ours gets the prefix `table_`."""
    own = {name: entry[name] for name in ("image", "text") if name in entry} | {"score": score}
    return own | {f"table_{name}" if name in own else name: value for name, value in entry["fields"].items()}
