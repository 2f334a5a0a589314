"""A frozen vision model as a grid of patch features, and the `grid` and `detr` extractors, which pool it over boxes."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoConfig, AutoImageProcessor, AutoModel

from .detector import Detector, detector_classes
from .errors import UserError
from .extractor_base import CELLS_HELP, PHOTOS_AT_ONCE, REVISION_HELP, Extractor, setting
from .model_names import CONFIG, PREPROCESSOR, BackboneName, model_folder, model_type, read_weights, weights_file
from .photo import Size
from .regions import Regions, box_shares, grid_boxes

GridAndWhole = tuple[torch.Tensor, torch.Tensor]  # rows,columns,D and D
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MOST_LEADING_TOKENS = 16  # class, distillation and register tokens


class PatchEncoder(nn.Module):
    """`forward` takes one normalised photo, 1,3,H,W, and a layer: 0 is the embeddings, and None the model's output."""

    mean: Sequence[float]
    std: Sequence[float]


def pick_layer(states: Sequence[torch.Tensor], layer: int) -> torch.Tensor:
    if not -len(states) <= layer < len(states):
        raise UserError(f"The backbone has layers 0 to {len(states) - 1}, so there is no layer {layer}.")
    return states[layer]


def split_tokens(states: torch.Tensor, side: int | None = None) -> GridAndWhole:
    """Class and register tokens come first."""
    if side is None or not 0 <= len(states) - side * side <= MOST_LEADING_TOKENS:
        side = math.isqrt(len(states))
    patches = states[-side * side :]
    return patches.view(side, side, -1), states[0] if len(states) > len(patches) else patches.mean(0)


class TransformersEncoder(PatchEncoder):
    """Also timm's models, which Transformers wraps, and the image tower of CLIP, FLAVA and their kin."""

    def __init__(self, name: str, revision: str | None, size: int, untrained: bool) -> None:
        super().__init__()
        folder = model_folder(name, revision, (CONFIG, PREPROCESSOR), weights=not untrained)
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        (getattr(whole, "model_args", None) or {}).pop("num_classes", None)  # timm saves it, and the wrapper sets it
        if untrained:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                model = AutoModel.from_config(whole, dtype=torch.float32)
        else:
            model = AutoModel.from_pretrained(folder, config=whole, dtype=torch.float32, trust_remote_code=False)
        self.model = getattr(model, "vision_model", getattr(model, "image_model", model))
        parameters, config = inspect.signature(self.model.forward).parameters, self.model.config
        if "pixel_values" not in parameters:
            raise UserError(
                f"{name} is not a vision model: it takes no pixels. Give one such as facebook/dinov2-small."
            )
        preprocessing = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        timm_settings = getattr(preprocessing, "data_config", None)
        self.mean = timm_settings["mean"] if timm_settings else preprocessing.image_mean
        self.std = timm_settings["std"] if timm_settings else preprocessing.image_std
        patch = getattr(config, "patch_size", None)
        self.side = size // patch if isinstance(patch, int) else None
        self.options: dict[str, object] = {}
        if size != getattr(config, "image_size", size) and "interpolate_pos_encoding" in parameters:
            self.options["interpolate_pos_encoding"] = True
        self.shuffles = config.model_type == "vit_mae"  # it hides and shuffles patches unless told otherwise
        if self.shuffles:
            config.mask_ratio = 0.0
        inner = getattr(self.model, "timm_model", None)
        self.channels_last = str(getattr(inner, "output_fmt", "")).endswith("NHWC")
        if timm_settings and timm_settings["input_size"][-1] != size and hasattr(inner, "set_input_size"):
            self.model.timm_model.set_input_size(img_size=(size, size))

    def forward(self, pixels: torch.Tensor, layer: int | None) -> GridAndWhole:
        options = self.options | ({} if layer is None else {"output_hidden_states": True})
        if self.shuffles and self.side:
            options["noise"] = torch.arange(self.side**2, dtype=torch.float32, device=pixels.device)[None]
        output = self.model(pixel_values=pixels, **options)
        states = (output.last_hidden_state if layer is None else pick_layer(output.hidden_states, layer))[0]
        if states.ndim == 2:
            return split_tokens(states, self.side)
        if self.channels_last and layer is None:
            states = states.permute(2, 0, 1)
        return states.permute(1, 2, 0), states.mean((1, 2))


class WeightsEncoder(PatchEncoder):
    """A model that is computed straight from the tensors of its authors' file, under their names."""

    epsilon: float

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        for name, value in state.items():
            self.register_buffer(name.replace(".", "/"), value.float())

    def weight(self, name: str) -> torch.Tensor:
        if (value := self._buffers.get(name.replace(".", "/"))) is None:
            raise UserError(f"The backbone's file lacks {name}. Give the whole checkpoint, as it was published.")
        return value

    def linear(self, name: str, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))

    def norm(self, name: str, inputs: torch.Tensor) -> torch.Tensor:
        gain, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return functional.layer_norm(inputs, gain.shape, gain, bias, self.epsilon)


def count_numbered(state: Mapping[str, object], prefix: str) -> int:
    return len({name.removeprefix(prefix).partition(".")[0] for name in state if name.startswith(prefix)})


class PlainVit(WeightsEncoder):
    """MoCo v3's and MAE's own files, pre-trained or fine-tuned: a pre-norm ViT under timm's names."""

    mean, std, epsilon = IMAGENET_MEAN, IMAGENET_STD, 1e-6
    PREFIXES = ("module.base_encoder.", "base_encoder.", "module.", "")
    PARTS = ("cls_token", "pos_embed", "patch_embed.", "blocks.", "norm.")

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        prefix = next(prefix for prefix in self.PREFIXES if f"{prefix}cls_token" in state)
        own = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
        if odd := next((name for name in own if ".ls1." in name or "gamma_1" in name or name == "reg_token"), None):
            raise UserError(f"The backbone's file has {odd}, so it is no plain ViT. Give its Transformers folder.")
        super().__init__({name: value for name, value in own.items() if name.startswith(self.PARTS)})
        self.depth, width = count_numbered(own, "blocks."), own["cls_token"].shape[-1]
        # MoCo's ViT-S has as many heads as its ViT-B, and MAE's ViT-H as many as its ViT-L.
        self.heads = 12 if prefix and width % 12 == 0 and width < 1024 else min(max(width // 64, 1), 16)
        self.has_last_norm = "norm.weight" in own  # fine-tuned MAE has one only after pooling

    def forward(self, pixels: torch.Tensor, layer: int | None) -> GridAndWhole:
        kernel = self.weight("patch_embed.proj.weight")
        maps = functional.conv2d(pixels, kernel, self.weight("patch_embed.proj.bias"), kernel.shape[-1])
        places, first = split_tokens(self.weight("pos_embed")[0])
        places = functional.interpolate(places.permute(2, 0, 1)[None], maps.shape[2:], mode="bicubic")
        states = [torch.cat([self.weight("cls_token")[0] + first, (maps + places)[0].flatten(1).T])]
        for block in (f"blocks.{number}" for number in range(self.depth)):
            fused = self.linear(f"{block}.attn.qkv", self.norm(f"{block}.norm1", states[-1]))
            query, key, value = fused.unflatten(1, (3, 1, self.heads, -1)).permute(1, 2, 3, 0, 4)
            mixed = functional.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1)
            middle = states[-1] + self.linear(f"{block}.attn.proj", mixed)
            wide = functional.gelu(self.linear(f"{block}.mlp.fc1", self.norm(f"{block}.norm2", middle)))
            states.append(middle + self.linear(f"{block}.mlp.fc2", wide))
        chosen = pick_layer(states, -1 if layer is None else layer)
        return split_tokens(self.norm("norm", chosen) if layer is None and self.has_last_norm else chosen)


class OfaEncoder(WeightsEncoder):
    """OFA's encoder, on the photo and an empty text, from its Transformers or Fairseq file."""

    mean, std, epsilon = (0.5,) * 3, (0.5,) * 3, 1e-5
    RESNET = "embed_images."
    FAIRSEQ_NAMES = {".attn_ln.": ".self_attn_mid_layer_norm.", ".ffn_layernorm.": ".ffn_layer_norm."}
    STRIDE, BUCKETS = 16, 42  # there are positions for so many patches a side
    EMPTY_TEXT = [0, 2]  # start and end
    TEXT_OFFSET = 255  # the row of a relative distance of 0

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        own = {}
        for name, value in state.items():
            if name.startswith("encoder.") and not name.endswith(("rp_bucket", "num_batches_tracked", "version")):
                for theirs, ours in self.FAIRSEQ_NAMES.items():
                    name = name.replace(theirs, ours)
                own[name.removeprefix("encoder.")] = value
        of_resnet = [name for name in own if name.startswith(self.RESNET)]
        convolutions = {name.removeprefix(self.RESNET): own.pop(name) for name in of_resnet}
        if "embed_tokens.weight" in own:
            own["embed_tokens.weight"] = own["embed_tokens.weight"][self.EMPTY_TEXT]
        super().__init__(own)
        self.depth, self.heads = count_numbered(own, "layers."), len(self.weight("layers.0.self_attn.c_attn"))
        with torch.device("meta"):
            whole = ResNet(Bottleneck, [*(count_numbered(convolutions, f"layer{n}.") for n in (1, 2, 3)), 1])
        self.resnet = nn.Sequential()
        for name in ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3"):
            self.resnet.add_module(name, getattr(whole, name))
        try:
            self.resnet.load_state_dict({name: value.float() for name, value in convolutions.items()}, assign=True)
        except RuntimeError as error:
            raise UserError(f"The backbone's file does not hold OFA's ResNet: {error!s:.300}") from error

    def forward(self, pixels: torch.Tensor, layer: int | None) -> GridAndWhole:
        maps = self.resnet(pixels)[0]
        patches, types = self.linear("image_proj", maps.flatten(1).T), self.weight("type_embedding.weight")
        words = self.norm("layernorm_embedding", self.weight("embed_tokens.weight") + types[0])
        states = [torch.cat([self.norm("patch_layernorm_embedding", patches + types[1]), words])]

        rows, columns = torch.cartesian_prod(*(torch.arange(side, device=maps.device) for side in maps.shape[1:])).T
        tokens, count = torch.arange(len(words), device=maps.device), len(patches)
        of_patches = self.weight("embed_image_positions.weight")[self.BUCKETS * rows + columns + 1]
        of_words = self.weight("embed_positions.weight")[tokens]
        places = torch.cat([self.norm("image_pos_ln", of_patches), self.norm("pos_ln", of_words)])
        scale = (2 * places.shape[1] / self.heads) ** -0.5
        absolute = self._by_head("pos_q_linear", places) @ self._by_head("pos_k_linear", places).transpose(1, 2) * scale
        down, across = (line[:, None] - line + self.BUCKETS - 1 for line in (rows, columns))
        patch_pairs, token_pairs = (2 * self.BUCKETS - 1) * down + across, self.TEXT_OFFSET + tokens[:, None] - tokens
        for number in range(self.depth):
            bias = absolute.float().clone()
            bias[:, :count, :count] += self.weight(f"image_rel_pos_table_list.{number}.weight").T[:, patch_pairs]
            bias[:, count:, count:] += self.weight(f"token_rel_pos_table_list.{number}.weight").T[:, token_pairs]
            states.append(self._layer(f"layers.{number}", states[-1], bias, scale))
        chosen = (self.norm("layer_norm", states[-1]) if layer is None else pick_layer(states, layer))[:count]
        return chosen.unflatten(0, maps.shape[1:]), chosen.mean(0)

    def _by_head(self, name: str, states: torch.Tensor) -> torch.Tensor:
        return self.linear(name, states).unflatten(1, (self.heads, -1)).transpose(0, 1)

    def _layer(self, name: str, states: torch.Tensor, bias: torch.Tensor, scale: float) -> torch.Tensor:
        normed = self.norm(f"{name}.self_attn_layer_norm", states)
        query, key, value = (self._by_head(f"{name}.self_attn.{part}_proj", normed) for part in "qkv")
        mixed = functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        mixed = (mixed * self.weight(f"{name}.self_attn.c_attn")[:, None, None]).transpose(0, 1).flatten(1)
        attended = self.linear(f"{name}.self_attn.out_proj", mixed)
        states = states + self.norm(f"{name}.self_attn_mid_layer_norm", attended)
        wide = functional.gelu(self.linear(f"{name}.fc1", self.norm(f"{name}.final_layer_norm", states)))
        return states + self.linear(f"{name}.fc2", self.norm(f"{name}.ffn_layer_norm", wide))


def open_encoder(name: BackboneName, revision: str | None, size: int) -> PatchEncoder:
    kind = model_type(name.model, revision)
    if kind == "uniter":
        raise UserError(f"{name.model} is a UNITER checkpoint, which has no patches. It takes the two box probes only.")
    if kind not in (None, "ofa"):
        return TransformersEncoder(name.model, revision, size, name.untrained)
    if name.untrained:
        raise UserError(f"Only a Transformers or timm model can be built untrained, and {name.model} is neither.")
    state = read_weights(file := weights_file(name.model, revision), name.model)
    if any(f"{prefix}cls_token" in state for prefix in PlainVit.PREFIXES):
        return PlainVit(state)
    if f"encoder.{OfaEncoder.RESNET}conv1.weight" not in state:
        raise UserError(f"{file} holds neither OFA nor a ViT of MoCo v3 or MAE. Give other models by their folder.")
    if size > (largest := OfaEncoder.STRIDE * OfaEncoder.BUCKETS):
        raise UserError(f"OFA has positions for up to {largest} pixels, not {size}. Lower --backbone-size.")
    return OfaEncoder(state)


class Backbone:
    """A vision model that sees the whole photo, squeezed to a square: a crop would shift the boxes."""

    def __init__(self, name: str, revision: str | None, size: int, device: str) -> None:
        self.name, self.size, self.device = BackboneName.parse(name), size, device
        self.model = open_encoder(self.name, revision, size).eval().requires_grad_(False).to(device)

    def __call__(self, image: Image.Image) -> GridAndWhole:
        """The patch grid (rows, columns, D) and one vector for the whole photo (D)."""
        square = image.resize((self.size, self.size), Image.Resampling.BICUBIC)
        pixels = normalize(to_tensor(square), self.model.mean, self.model.std)[None].to(self.device)
        grid, whole = self.model(pixels, self.name.layer)
        return grid.float().cpu(), whole.float().cpu()


def pool_boxes(grid: torch.Tensor, boxes: torch.Tensor, size: Size) -> torch.Tensor:
    """K,D: the grid's mean over each pixel box, each cell weighted by the area that it shares with the box."""
    return box_shares(boxes, size, *grid.shape[:2]) @ grid.flatten(0, 1)


def unit_scale(features: torch.Tensor) -> torch.Tensor:
    """Zero mean and unit variance per region, so that loss weights and float16 suit every backbone."""
    return functional.layer_norm(features, features.shape[-1:])


@dataclass
class BackboneExtractor(Extractor):
    """Features are a vision backbone's patches averaged over each box, after one region for the whole photo."""

    backbone: str = setting("facebook/dinov2-small", "vision model whose patches are pooled: [untrained:]MODEL[:LAYER]")
    backbone_revision: str | None = setting(None, REVISION_HELP)
    backbone_size: int = setting(224, "side of the square that the backbone sees", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pin("backbone")

    @cached_property
    def backbone_model(self) -> Backbone:
        return Backbone(self.backbone, self.backbone_revision, self.backbone_size, self.device)

    def load(self, detect: bool) -> None:
        _ = self.backbone_model

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        grid, _ = self.backbone_model(image)
        return Regions(unit_scale(pool_boxes(grid, boxes, image.size)), boxes, image.size)

    def with_whole_photo(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        grid, whole = self.backbone_model(image)
        features = torch.cat([whole[None], pool_boxes(grid, boxes, image.size)])
        return Regions(unit_scale(features), torch.cat([grid_boxes(image.size, 1), boxes]), image.size)


@dataclass
class GridExtractor(BackboneExtractor):
    """The whole photo, then `cells` × `cells` cells."""

    name = "grid"
    cells: int = setting(3, CELLS_HELP, least=1)

    def find(self, image: Image.Image) -> Regions:
        return self.with_whole_photo(image, grid_boxes(image.size, self.cells))


@dataclass
class DetrExtractor(BackboneExtractor):
    """The whole photo, then a detector's boxes above `threshold`, most confident first."""

    name = "detr"
    gpu_batch = PHOTOS_AT_ONCE
    detector: str = setting("facebook/detr-resnet-50", "Transformers object detector")
    detector_revision: str | None = setting(None, REVISION_HELP)
    detector_size: int = setting(320, "short side of the photo that the detector sees", least=1)
    threshold: float = setting(0.5, "confidence that a box must exceed")
    min_boxes: int = setting(4, "fewest detected boxes", least=1)
    max_boxes: int = setting(15, "most detected boxes", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pin("detector")

    @cached_property
    def detector_model(self) -> Detector:
        return Detector(self.detector, self.detector_revision, self.detector_size, self.device)

    @property
    def class_names(self) -> list[str]:
        return detector_classes(self.detector, self.detector_revision)

    def load(self, detect: bool) -> None:
        super().load(detect)
        if detect:
            _ = self.detector_model

    def find(self, image: Image.Image) -> Regions:
        boxes, probs = self.detector_model(image)
        scores = probs[:, 1:].amax(1)
        count = min(max(int((scores > self.threshold).sum()), self.min_boxes), self.max_boxes)
        kept = scores.argsort(descending=True, stable=True)[:count]
        regions = self.with_whole_photo(image, boxes[kept])
        regions.class_probs = torch.cat([probs[kept].mean(0, keepdim=True), probs[kept]])
        regions.scores = torch.cat([torch.ones(1), scores[kept]])
        names = self.detector_model.config.id2label
        regions.objects = ["whole photo", *(names[index] for index in probs[kept, 1:].argmax(1).tolist())]
        return regions
