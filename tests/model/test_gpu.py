"""These need only what the model does: `python -m unittest tests/model/test_gpu.py` runs them without pytest."""

import unittest
from itertools import product

import numpy as np
import torch
from torch.testing import assert_close

from benchmarks.speed.workload import make_batch
from modeling_uniter import UniterConfig, UniterForPreTraining

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
needs_a_gpu = unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")


def model_and_batch(attention_dropout=0.0):
    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": attention_dropout}
    config = UniterConfig(**SIZES, **rates, vocab_size=120, region_feature_size=24, initializer_range=0.05)
    return UniterForPreTraining(config), make_batch(np.array([[5, 3], [2, 9], [7, 1]]), config, "cpu", "itm")


def run(model, batch, device, half=False):
    """The output and the gradients of a training step."""
    model.zero_grad()
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    with torch.autocast(device, torch.bfloat16, enabled=half):
        output = model.train().to(device)(**moved)
    output.loss.backward()
    return output, {
        name: value.grad.cpu().clone() for name, value in model.named_parameters() if value.grad is not None
    }


class Devices(unittest.TestCase):
    def check_bfloat16(self, device):
        for rate in (0.0, 0.1):  # without dropout, a GPU takes the variable-length kernel
            model, batch = model_and_batch(rate)
            exact = model.eval()(**batch)
            output, gradients = run(model, batch, device, half=True)
            assert not torch.equal(output.logits.cpu(), exact.logits)
            assert output.logits.dtype == output.loss.dtype == output.wra_distance.dtype == torch.float32
            assert_close(output.wra_distance.cpu(), exact.wra_distance, atol=0.03, rtol=0)
            assert all(value.isfinite().all() for value in gradients.values())

    def test_bfloat16_keeps_losses_and_transport_in_float32(self):
        self.check_bfloat16("cpu")

    @needs_a_gpu
    def test_bfloat16_on_a_gpu(self):
        self.check_bfloat16("cuda")

    @needs_a_gpu
    def test_a_gpu_gives_the_cpus_gradients(self):
        for compiled, half in product([False, True], repeat=2):
            model, batch = model_and_batch()
            _, expected = run(model, batch, "cpu")
            if compiled:
                model.uniter.encoder.compile(fullgraph=True)
            _, found = run(model, batch, "cuda", half)
            assert_close(found, expected, atol=3e-2 if half else 1e-3, rtol=5e-2 if half else 1e-2)
