"""The bottom-up detector's golden case is defined on weights that follow from their names."""

import zlib

import numpy as np
import torch

GAINS = {
    "stem.conv1.weight": 1 / 64,
    "objectness_logits.weight": 2,
    "anchor_deltas.weight": 0.25,
    "cls_score.weight": 8,
    "attr_score.weight": 4,
}
LAST_BIASES = {"cls_score.bias": 12, "attr_score.bias": 5}


def synthetic_weight(name, shape):
    if name.endswith("num_batches_tracked"):
        return torch.tensor(0)
    values = 2 * np.random.default_rng(zlib.crc32(name.encode())).random(shape) - 1
    if "cell_anchors" in name:
        halves = np.array([[side / r**0.5, side * r**0.5] for r in (0.5, 1, 2) for side in (64, 128, 256, 512)]) / 2
        values = np.hstack([-halves, halves])
    elif name.endswith(("running_var", "norm.weight")):
        values = (1 + values / 4) * (0.25 if name.endswith("conv3.norm.weight") else 1)
    elif len(shape) == 1:
        values *= 0.05
        values[-1] += next((extra for end, extra in LAST_BIASES.items() if name.endswith(end)), 0)
    elif "cls_embedding" not in name:
        rows = values.reshape(shape[0], -1)
        gain = next((gain for end, gain in GAINS.items() if name.endswith(end)), 1)
        values = ((rows - rows.mean(1, keepdims=True)) * gain * (6 / rows.shape[1]) ** 0.5).reshape(shape)
    return torch.from_numpy(values).float()
