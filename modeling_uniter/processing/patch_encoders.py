"""Vision models behind one call: pixels to a grid of patch features, row by row, at any layer."""

import inspect
import math
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoImageProcessor, AutoModel

from .errors import UserError
from .model_names import CONFIG, PREPROCESSOR, model_folder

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
