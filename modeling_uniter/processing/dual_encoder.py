"""The two towers of a SigLIP model, each loaded alone: boxes and sentences as directions in the space they share."""

import ctypes
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from PIL import Image
from torch.nn import functional
from transformers import AutoImageProcessor, PreTrainedTokenizerFast, SiglipTextModel, SiglipVisionModel
from transformers.utils import logging

from .backbone import box_shares
from .detector import is_panorama, parts_of
from .model_names import CONFIG, PREPROCESSOR, TOKENIZER, model_folder
from .precision import halve_products, has_fast_bfloat16, products_in

REMEMBERED_TEXTS = 1 << 16  # 100 MB
TEXTS_AT_ONCE = 16
# The head favours a few patches that sum up the whole photo. Inside a box, flatter attention finds more of the box.
BOX_SHARPNESS = 0.3
PART_RATIO = 1.5  # that of an ordinary photo


@contextmanager
def quietly() -> Iterator[None]:
    """Transformers would report on weights that are left out on purpose, such as the other tower's."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class ImageTower:
    def __init__(self, name: str, revision: str | None, device: str) -> None:
        folder = model_folder(name, revision, (CONFIG, PREPROCESSOR), weights=True)
        with quietly():
            self.preprocessing = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            tower = SiglipVisionModel.from_pretrained(folder, dtype=torch.float32).eval().to(device)
        self.tower = getattr(tower, "vision_model", tower).requires_grad_(False)
        self.device, self.is_halved = device, has_fast_bfloat16(device)
        if self.is_halved:
            halve_products(self.tower.encoder)

    def __call__(self, image: Image.Image, boxes: torch.Tensor) -> torch.Tensor:
        """K,D of unit length. A box of the whole photo gives the model's own vector. A panorama is seen in parts."""
        parts = map(image.crop, parts_of(image.size, PART_RATIO, 0)) if is_panorama(image.size) else [image]
        grids = [patches.unflatten(0, (math.isqrt(len(patches)), -1)) for patches in map(self.patches, parts)]
        grid = torch.cat(grids, int(image.width > image.height))
        return self.pool(grid.flatten(0, 1), box_shares(boxes, image.size, *grid.shape[:2]))

    def patches(self, image: Image.Image) -> torch.Tensor:
        pixels = self.preprocessing(images=image, return_tensors="pt")["pixel_values"].to(self.device)
        with products_in(self.device, False):
            states = self.tower.embeddings(pixels)
        with products_in(self.device, self.is_halved):
            return self.tower.post_layernorm(self.tower.encoder(states).last_hidden_state)[0].float()

    def pool(self, patches: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """The tower's pooling head once for each box, with its attention weighted by the box's share of each patch."""
        head, attention = self.tower.head, self.tower.head.attention
        layers = zip(attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True)
        is_whole = (shares * shares.shape[1] > 0.99).all(1)
        with products_in(self.device, False):
            query, keys, values = (
                functional.linear(inputs, *layer).unflatten(1, (attention.num_heads, -1)).transpose(0, 1)
                for inputs, layer in zip((head.probe[0], patches, patches), layers, strict=True)
            )
            queries = query * torch.where(is_whole, 1, BOX_SHARPNESS).to(query)[:, None]
            mixed = functional.scaled_dot_product_attention(queries, keys, values, shares.to(query).log())
            pooled = attention.out_proj(mixed.transpose(0, 1).flatten(1))
            return functional.normalize(pooled + head.mlp(head.layernorm(pooled))).cpu()


class TextTower:
    """It remembers the latest texts: training repeats them, and a query is both shortlisted and re-ranked."""

    def __init__(self, name: str, revision: str | None, device: str) -> None:
        folder = model_folder(name, revision, (CONFIG, *TOKENIZER), weights=True)
        with quietly():
            # The model's own class would rebuild the vocabulary or, for the first SigLIP, need SentencePiece.
            self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
            self.tower = SiglipTextModel.from_pretrained(folder, dtype=torch.float32).eval().to(device)
        if sys.platform == "linux":  # glibc would keep the 200 MB that reading the vocabulary took
            getattr(ctypes.CDLL(None), "malloc_trim", id)(0)
        self.device, self.is_halved = device, has_fast_bfloat16(device)
        if self.is_halved:
            halve_products(self.tower.requires_grad_(False))
        # Only the last position is read, so the last layer's products are spared for the others.
        last = getattr(self.tower, "text_model", self.tower).encoder.layers[-1]
        for part in (last.self_attn.out_proj, last.mlp):
            part.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
        self.known: dict[str, torch.Tensor] = {}
        self.turn = threading.Lock()

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        """N,D of unit length, rounded as stored regions are."""
        texts = [" ".join(text.lower().split()) for text in texts]  # the tower was trained on lower case
        with self.turn:
            if len(self.known) > REMEMBERED_TEXTS:
                self.known.clear()
            new = [text for text in dict.fromkeys(texts) if text not in self.known]
            for start in range(0, len(new), TEXTS_AT_ONCE):
                part = new[start : start + TEXTS_AT_ONCE]
                self.known |= zip(part, self.encode(part).half(), strict=True)
            return torch.stack([self.known[text].float() for text in texts])

    @torch.no_grad()
    def encode(self, texts: list[str]) -> torch.Tensor:
        length = self.tower.config.max_position_embeddings  # it reads the last position, padding or not
        ids = self.tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        with products_in(self.device, self.is_halved):
            pooled = self.tower(input_ids=ids["input_ids"].to(self.device)).pooler_output
        return functional.normalize(pooled.float()).cpu()


# Processors are copied freely, and all share these.
image_tower, text_tower = lru_cache(maxsize=1)(ImageTower), lru_cache(maxsize=1)(TextTower)
