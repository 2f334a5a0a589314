"""The two towers of a SigLIP model, each loaded alone: boxes and sentences as directions in the space they share."""

import json
import math
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn import functional
from transformers.utils import logging

from .backbone import box_shares, grid_boxes
from .detector import REDUCING_GAP, is_panorama, parts_of
from .graph_making import export, fuse_attention, quantise, release_memory, run_graph, sample_photos, undisturbed
from .graphs import Unfit, cached_graph
from .model_names import CONFIG, PREPROCESSOR, TOKENIZER, exact_revision, model_folder
from .precision import Batches, filled, halve_products, has_fast_bfloat16, products_in, takes_batches
from .text_vectors import LAYOUT, PIECES, TextGraph, TextVectors, text_graph

GPU_TEXTS = 32  # at once
LEAST_COSINE = 0.99  # of a graph's vectors with those of float32, on average
CALIBRATING_TEXTS = (
    "a dog",
    "two people are riding horses along a beach at sunset.",
    "what colour is the bus on the left?",
    "red running shoes for men, size 42",
    "the woman in a blue coat behind the table",
    "a photo of a kitchen with no people",
    "ein kleines haus am see",
    "is it raining?",
)
CHECKING_TEXTS = ("three zebras", "how many cups are there?", "l'été à 東京 🐕 (1999)", "so very long" * 40)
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


def _require_alike(found: torch.Tensor, expected: torch.Tensor) -> None:
    if not (cosine := (found * expected).sum(1).mean()) >= LEAST_COSINE:
        raise Unfit(f"in 8 bits, its vectors have a cosine of only {cosine:.3f} with the true ones")


class ImageNetwork(nn.Module):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__()
        with quietly():
            folder = model_folder(name, revision, weights=True)
            tower = transformers.SiglipVisionModel.from_pretrained(folder, dtype=torch.float32)
        self.tower = getattr(tower, "vision_model", tower).eval().requires_grad_(False)

    def forward(self, pixels: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """K,D from the parts of one photo, and each box's share of every patch of these."""
        return self.pool(self.patches(self.tower.embeddings(pixels)).flatten(0, 1), shares)

    def patches(self, states: torch.Tensor) -> torch.Tensor:
        return self.tower.post_layernorm(self.tower.encoder(states).last_hidden_state).float()

    def pool(self, patches: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """The tower's pooling head once for each box, with its attention weighted by the box's share of each patch."""
        head, attention = self.tower.head, self.tower.head.attention
        heads, width = attention.num_heads, attention.embed_dim
        weight, bias = attention.in_proj_weight.view(3, width, width), attention.in_proj_bias.view(3, width)
        query = functional.linear(head.probe, weight[0], bias[0]).view(heads, 1, -1) / math.sqrt(attention.head_dim)
        logits = query @ weight[1].view(heads, -1, width) @ patches.T  # the one query spares the keys' product
        values = functional.linear(patches, weight[2], bias[2]).unflatten(1, (heads, -1)).transpose(0, 1)
        is_whole = shares.amin(1, keepdim=True) * shares.shape[1] > 0.99
        mixed = (logits * torch.where(is_whole, 1.0, BOX_SHARPNESS) + shares.log()).softmax(2) @ values
        pooled = attention.out_proj(mixed.transpose(0, 1).flatten(1))
        return functional.normalize(pooled + head.mlp(head.layernorm(pooled)))


class ImageTower:
    def __init__(self, name: str, revision: str | None, device: str, as_graph: bool) -> None:
        folder = model_folder(name, revision, (CONFIG, PREPROCESSOR))
        with quietly():
            self.preprocessing = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            config = transformers.SiglipVisionConfig.from_pretrained(folder)
        self.size, self.side = config.image_size, config.image_size // config.patch_size  # in pixels, and patches
        self.device, self.graph = device, None
        if as_graph:
            key = "image tower", exact_revision(name, revision)
            self.graph = cached_graph(key, partial(self._make_graph, name, revision), torch.get_num_threads)
        if self.graph is None:
            self.network, self.is_halved = ImageNetwork(name, revision).to(device), has_fast_bfloat16(device)
            self.patches = Batches(self._patches, device)
            if self.is_halved:
                halve_products(self.network.tower.encoder)

    def __call__(self, image: Image.Image, boxes: torch.Tensor) -> torch.Tensor:
        """K,D of unit length. A box of the whole photo gives the model's own vector. A panorama is seen in parts."""
        inputs = self._inputs(image, boxes)
        if self.graph:
            return run_graph(self.graph, inputs)
        patches = torch.cat(list(map(self.patches, inputs["pixels"])))
        with products_in(self.device, False):
            return self.network.pool(patches, inputs["shares"].to(self.device)).cpu()

    def _inputs(self, image: Image.Image, boxes: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = list(map(image.crop, parts_of(image.size, PART_RATIO, 0))) if is_panorama(image.size) else [image]
        parts = [part.reduce(max(1, min(part.size) // (REDUCING_GAP * self.size))) for part in parts]
        if image.width > image.height:
            shares = box_shares(boxes, image.size, self.side, self.side * len(parts))
            shares = shares.unflatten(1, (self.side, len(parts), self.side)).transpose(1, 2).flatten(1)
        else:
            shares = box_shares(boxes, image.size, self.side * len(parts), self.side)
        return {"pixels": self.preprocessing(images=parts, return_tensors="pt")["pixel_values"], "shares": shares}

    def _patches(self, pixels: torch.Tensor) -> torch.Tensor:
        with products_in(self.device, False):
            states = self.network.tower.embeddings(pixels.to(self.device))
        with products_in(self.device, self.is_halved):
            return self.network.patches(states)

    @undisturbed()
    def _make_graph(self, name: str, revision: str | None, folder: Path) -> None:
        calibrating, checking = (
            [self._inputs(photo, grid_boxes(photo.size, 2)) for photo in photos] for photos in sample_photos()
        )
        network = ImageNetwork(name, revision)
        expected = torch.cat([network(**inputs) for inputs in checking])
        encoder = network.tower.encoder
        spared = encoder.layers[0].self_attn.out_proj  # rounding its input spoils photos with a plain background
        quantise([encoder], lambda: [network(**inputs) for inputs in calibrating], spared=[spared])
        fuse_attention(encoder)
        traced = self._inputs(Image.new("RGB", (90, 30)), grid_boxes((90, 30), 3))
        graph = export(network, traced, folder, {"pixels": [0], "shares": [0, 1]})
        _require_alike(torch.cat([run_graph(graph, inputs) for inputs in checking]), expected)


class TextNetwork(nn.Module):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__()
        self.folder = model_folder(name, revision, (CONFIG, *TOKENIZER), weights=True)
        with quietly():
            # The model's own class would rebuild the vocabulary.
            self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder, trust_remote_code=False)
            tower = transformers.SiglipTextModel.from_pretrained(self.folder, dtype=torch.float32)
        release_memory()
        self.tower = getattr(tower, "text_model", tower).eval().requires_grad_(False)
        self.length = tower.config.max_position_embeddings  # it reads the last position, padding or not
        # So the last layer's products are spared for the others.
        for part in (self.tower.encoder.layers[-1].self_attn.out_proj, self.tower.encoder.layers[-1].mlp):
            part.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])

    def ids(self, texts: Sequence[str]) -> torch.Tensor:
        options = {"padding": "max_length", "max_length": self.length, "truncation": True, "return_tensors": "pt"}
        return self.tokenizer(list(texts), **options)["input_ids"]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return functional.normalize(self.tower(input_ids=ids).pooler_output.float())


@undisturbed()
def _make_text_graph(name: str, revision: str | None, folder: Path) -> None:
    """The word table lies in the graph's data file, which is mapped: only the rows that a text needs are read."""
    network = TextNetwork(name, revision)
    ids = network.ids(CHECKING_TEXTS)
    expected = network(ids)
    quantise([network.tower.encoder], lambda: network(network.ids(CALIBRATING_TEXTS)))
    fuse_attention(network.tower.encoder)
    network.tower.embeddings.token_embedding.half()
    shutil.copyfile(network.folder / PIECES, folder / PIECES)
    layout = {"length": network.length, "padding": network.tokenizer.pad_token_id, "width": expected.shape[1]}
    (folder / LAYOUT).write_text(json.dumps(layout))
    graph = TextGraph(export(network, {"ids": ids[:1]}, folder))
    if list(map(graph.ids, CHECKING_TEXTS)) != ids.tolist():
        raise Unfit(f"its {PIECES} and its tokenizer disagree")
    _require_alike(torch.from_numpy(graph(list(CHECKING_TEXTS))), expected)


@lru_cache(maxsize=1)  # processors are copied freely, and all share it
def text_tower(name: str, revision: str | None, device: str, as_graph: bool) -> TextVectors:
    exact = exact_revision(name, revision)
    tower = text_graph(exact, None, torch.get_num_threads) if as_graph else None
    if as_graph and not tower and (model_folder(name, revision, [PIECES]) / PIECES).exists():
        tower = text_graph(exact, partial(_make_text_graph, name, revision), torch.get_num_threads)
    if tower:
        return tower
    network, is_halved = TextNetwork(name, revision).to(device), has_fast_bfloat16(device)
    size, turn = GPU_TEXTS if takes_batches(device) else 1, threading.Lock()
    if is_halved:
        halve_products(network)

    def encode(texts: list[str]) -> np.ndarray:
        with turn, torch.no_grad(), products_in(device, is_halved):
            vectors = [network(filled(ids, size).to(device)) for ids in network.ids(texts).split(size)]
        return torch.cat(vectors)[: len(texts)].cpu().numpy()

    key = "text tower", exact, torch.device(device).type, is_halved
    return TextVectors(key, network.tower.head.out_features, encode)


image_tower = lru_cache(maxsize=1)(ImageTower)
