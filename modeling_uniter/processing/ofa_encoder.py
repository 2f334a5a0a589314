"""OFA's encoder on a photo and an empty text, from a file of the Hub's layout or Fairseq's."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck, ResNet

from .errors import UserError
from .patch_encoders import GridAndWhole, WeightsEncoder, count_numbered, pick_layer

MARK = "encoder.embed_images.conv1.weight"
STRIDE, BUCKETS = 16, 42  # there are positions for so many patches a side
LARGEST_SIDE = STRIDE * BUCKETS
EMPTY_TEXT = (0, 2)  # start and end
TEXT_OFFSET = 255  # the row of a relative distance of 0
_FAIRSEQ_NAMES = {".attn_ln.": ".self_attn_mid_layer_norm.", ".ffn_layernorm.": ".ffn_layer_norm."}
_RESNET = "embed_images."


class OfaEncoder(WeightsEncoder):
    mean, std, epsilon = (0.5,) * 3, (0.5,) * 3, 1e-5

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        own = {}
        for name, value in state.items():
            if name.startswith("encoder.") and not name.endswith(("rp_bucket", "num_batches_tracked", "version")):
                for theirs, ours in _FAIRSEQ_NAMES.items():
                    name = name.replace(theirs, ours)
                own[name.removeprefix("encoder.")] = value
        convolutions = {name.removeprefix(_RESNET): own.pop(name) for name in list(own) if name.startswith(_RESNET)}
        if "embed_tokens.weight" in own:
            own["embed_tokens.weight"] = own["embed_tokens.weight"][list(EMPTY_TEXT)]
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
        of_patches = self.norm(
            "image_pos_ln", self.weight("embed_image_positions.weight")[BUCKETS * rows + columns + 1]
        )
        places = torch.cat([of_patches, self.norm("pos_ln", self.weight("embed_positions.weight")[tokens])])
        scale = (2 * places.shape[1] / self.heads) ** -0.5
        absolute = self._by_head("pos_q_linear", places) @ self._by_head("pos_k_linear", places).transpose(1, 2) * scale
        down, across = (line[:, None] - line + BUCKETS - 1 for line in (rows, columns))
        patch_pairs, token_pairs = (2 * BUCKETS - 1) * down + across, TEXT_OFFSET + tokens[:, None] - tokens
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
        states = states + self.norm(
            f"{name}.self_attn_mid_layer_norm", self.linear(f"{name}.self_attn.out_proj", mixed)
        )
        wide = functional.gelu(self.linear(f"{name}.fc1", self.norm(f"{name}.final_layer_norm", states)))
        return states + self.linear(f"{name}.fc2", self.norm(f"{name}.ffn_layer_norm", wide))
