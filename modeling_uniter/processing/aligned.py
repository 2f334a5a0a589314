"""The `aligned` extractor: a detector's boxes, described in the space that a dual encoder shares with text."""

import json
import math
import shutil
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.ops import batched_nms, box_iou

from .detector import REDUCING_GAP, Detector, DetectorNetwork, detector_classes, is_panorama, parts_of
from .errors import UserError
from .extractor_base import (
    CELLS_HELP,
    PHOTOS_AT_ONCE,
    REVISION_HELP,
    Batches,
    Extractor,
    Settings,
    filled,
    halve_products,
    has_fast_bfloat16,
    products_in,
    quietly,
    setting,
    takes_batches,
)
from .graph_making import export, fuse_attention, quantise, release_memory, run_graph, sample_photos, undisturbed
from .graphs import LAYOUT, PIECES, TextGraph, TextVectors, Unfit, cached_graph, chosen_runtime, runs_graphs, text_graph
from .model_names import CONFIG, PREPROCESSOR, TOKENIZER, BackboneName, exact_revision, model_folder, model_type
from .regions import Regions, box_shares, grid_boxes

GPU_TEXTS = 32  # at once
LEAST_COSINE = 0.99  # of a graph's vectors with those of float32, on average
MOST_CHANGE = 0.05  # that 8 bits may make, on average, to a query's probabilities or to its box, in shares of the photo
CALIBRATING_SIDE = 480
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
SAME_THING_IOU = 0.7  # of two boxes of one class, which would be counted twice
NAMING_IOU = 0.4  # of a given box with the detection that names it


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


class GraphDetector(Detector):
    def open_network(self, name: str, revision: str | None) -> Callable[[torch.Tensor], torch.Tensor]:
        key, make = ("detector", exact_revision(name, revision)), partial(self._make_graph, name, revision)
        if self.config.model_type == "detr" and (graph := cached_graph(key, make, torch.get_num_threads)):
            return lambda pixels: run_graph(graph, {"pixels": pixels[None]})[0]
        return super().open_network(name, revision)

    @undisturbed()
    def _make_graph(self, name: str, revision: str | None, folder: Path) -> None:
        calibrating, checking = ([self.pixels(one, CALIBRATING_SIDE)[0] for one in part] for part in sample_photos())
        network = DetectorNetwork(name, revision)
        detr = network.model.model
        expected = torch.cat(list(map(network, checking)))
        quantise([detr.encoder, detr.decoder], lambda: list(map(network, calibrating)), resnet=detr.backbone.model)
        fuse_attention(detr.encoder)
        graph = export(network, {"pixels": calibrating[0]}, folder, {"pixels": [2, 3]})
        found = torch.cat([run_graph(graph, {"pixels": pixels}) for pixels in checking])
        classes = (found[..., 4:].softmax(2) - expected[..., 4:].softmax(2)).abs().sum(2).mean() / 2
        if not (change := classes.maximum((found - expected)[..., :4].abs().mean())) <= MOST_CHANGE:
            raise Unfit(f"8 bits change its boxes or their probabilities by {change:.0%}")


@lru_cache(maxsize=1)
def shared_detector(name: str, revision: str | None, size: int, device: str, as_graph: bool) -> Detector:
    with quietly():
        return (GraphDetector if as_graph else Detector)(name, revision, size, device, has_fast_bfloat16(device))


image_tower = lru_cache(maxsize=1)(ImageTower)


def is_siglip(backbone: str, revision: str | None) -> bool:
    name = BackboneName.parse(backbone)
    try:
        return name == BackboneName(name.model) and model_type(name.model, revision) == "siglip"
    except OSError:  # `pin` says what is wrong
        return True


@dataclass
class AlignedExtractor(Extractor):
    """The whole photo, a detector's boxes with the most confident first, then cells for what it does not know.

    The whole photo and the cells have the class "background". Features have a root mean square of 1.
    """

    name = "aligned"
    reads_text = True
    gpu_batch = PHOTOS_AT_ONCE
    backbone: str = setting("google/siglip2-base-patch16-224", "SigLIP or fixed-size SigLIP 2 model")
    backbone_revision: str | None = setting(None, REVISION_HELP)
    detector: str = setting("facebook/detr-resnet-50", "Transformers object detector")
    detector_revision: str | None = setting(None, REVISION_HELP)
    detector_size: int = setting(480, "short side of the photo that the detector sees", least=1)
    threshold: float = setting(0.3, "confidence that a box must exceed")
    min_boxes: int = setting(4, "fewest detected boxes", least=0)
    max_boxes: int = setting(40, "most detected boxes", least=1)
    cells: int = setting(2, CELLS_HELP, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        chosen_runtime(self.runtime)
        self.pin("backbone")
        self.pin("detector")
        if not is_siglip(self.backbone, self.backbone_revision):
            raise UserError(
                f"The aligned extractor takes a SigLIP model of fixed size as its backbone, and {self.backbone} is "
                f"none. For any other vision model, add --extractor detr."
            )

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        backbone, revision = settings.get("backbone"), settings.get("backbone_revision")
        return super().takes(settings) and (not backbone or is_siglip(str(backbone), str(revision or "")))

    @cached_property
    def image_tower(self) -> ImageTower:
        return image_tower(self.backbone, self.backbone_revision, self.device, runs_graphs(self.device, self.runtime))

    @cached_property
    def detector_model(self) -> Detector:
        as_graph = runs_graphs(self.device, self.runtime)
        return shared_detector(self.detector, self.detector_revision, self.detector_size, self.device, as_graph)

    @cached_property
    def width(self) -> int:
        folder = model_folder(self.backbone, self.backbone_revision)
        with quietly():
            return transformers.SiglipVisionConfig.from_pretrained(folder).hidden_size

    @property
    def class_names(self) -> list[str]:
        return detector_classes(self.detector, self.detector_revision)

    def load(self, detect: bool) -> None:
        _ = self.image_tower, self.detector_model  # the detector names given boxes too

    def text_vectors(self, texts: Sequence[str]) -> torch.Tensor:
        if not any(text.strip() for text in texts):  # photos alone need no text tower
            return torch.zeros(len(texts), self.width)
        device = self.device if torch.utils.data.get_worker_info() is None else "cpu"  # a forked worker has no GPU
        tower = text_tower(self.backbone, self.backbone_revision, device, runs_graphs(device, self.runtime))
        return torch.from_numpy(tower(texts))

    def find(self, image: Image.Image) -> Regions:
        boxes, probs = self.detector_model(image)
        scores, classes = probs[:, 1:].max(1)
        distinct = batched_nms(boxes, scores, classes, SAME_THING_IOU)
        count = min(max(int((scores[distinct] > self.threshold).sum()), self.min_boxes), self.max_boxes)
        if is_panorama(image.size):  # a crowd in one part must not push out the other parts' things
            repeats = (classes[distinct, None] == classes[distinct]).tril(-1).sum(1)
            turns = torch.where(scores[distinct] > self.threshold, repeats, len(distinct))
            distinct = distinct[turns.argsort(stable=True)[:count].sort().values]
        kept, cells = distinct[:count], grid_boxes(image.size, self.cells) if self.cells > 1 else torch.empty(0, 4)
        regions = self._regions(image, torch.cat([grid_boxes(image.size, 1), boxes[kept], cells]))
        background = torch.eye(1, probs.shape[1])
        regions.class_probs = torch.cat([background, probs[kept], background.expand(len(cells), -1)])
        regions.scores = torch.cat([torch.ones(1), scores[kept], torch.zeros(len(cells))])
        names = self.detector_model.config.id2label
        regions.objects = ["whole photo", *(names[index] for index in classes[kept].tolist()), *["cell"] * len(cells)]
        return regions

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        """A given box holds something. It takes the classes of a detection in its place, or else all alike."""
        found, probs = self.detector_model(image)
        overlaps = box_iou(boxes, found).nan_to_num()
        fit, best = (overlaps * (overlaps > NAMING_IOU) * (probs[:, 1:].amax(1) + 0.5)).max(1)
        regions = self._regions(image, boxes)
        classes = torch.where(fit[:, None] > 0, probs[best, 1:], 1.0)
        regions.class_probs = functional.pad(functional.normalize(classes, p=1), (1, 0))
        return regions

    def _regions(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        vectors = self.image_tower(image, boxes)
        return Regions(vectors * vectors.shape[1] ** 0.5, boxes, image.size)
