import pytest
import torch

from modeling_uniter.processing.extractor_base import has_fast_bfloat16


@pytest.mark.parametrize("has_it", [True, False])
def test_bfloat16_follows_the_processor_however_it_is_named(monkeypatch, has_it):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert [has_fast_bfloat16(device) for device in ("cpu", "cpu:0", "mps")] == [has_it, has_it, False]
