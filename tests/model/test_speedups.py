"""Whatever saves time or memory gives the results of the plain computation."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import random_inputs, tiny_config
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

from modeling_uniter import UniterForImageTextRetrieval, UniterForPreTraining, UniterModel
from modeling_uniter.model import modeling_uniter, packing
from modeling_uniter.model.modeling_uniter import drop_out
from modeling_uniter.runtime import kernels

ragged = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5)
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
LABELS = torch.tensor([1, 0, 1])


def gradients(model, **inputs):
    torch.manual_seed(1)
    model.zero_grad()
    model(**inputs).loss.backward()
    return {name: value.grad.clone() for name, value in model.named_parameters() if value.grad is not None}


@given(ragged, st.integers(0, 99), st.sampled_from([0, 10**9]))
def test_wanted_states_are_those_of_the_whole_pass(sizes, seed, padding_worth_a_call):
    model, inputs = UniterModel(tiny_config()).eval(), random_inputs(*zip(*sizes, strict=True))
    whole = model(**inputs, output_attentions=True)  # padded, eager and complete
    wanted = torch.rand(whole.last_hidden_state.shape[:2], generator=torch.Generator().manual_seed(seed)) < 0.3
    with mock.patch.object(packing, "PADDING_WORTH_A_CALL", padding_worth_a_call):
        part, pooled = (model(**inputs, wanted_states=asked) for asked in (wanted, False))
    assert_close(part.last_hidden_state[wanted], whole.last_hidden_state[wanted], **CLOSE)
    for output in (part, pooled):
        assert_close(output.pooler_output, whole.pooler_output, **CLOSE)


@pytest.mark.parametrize("objective", ["itm", "mlm", "mrfr"])
def test_shortcuts_keep_the_gradients(objective, monkeypatch):
    model = UniterForPreTraining(tiny_config(hidden_dropout_prob=0, attention_probs_dropout_prob=0)).train()
    inputs = random_inputs() | {"objective": objective}
    inputs |= {
        "itm": {"labels": LABELS},
        "mlm": {"labels": inputs["input_ids"].masked_fill(torch.arange(7) != 1, -100)},
        "mrfr": {"masked_regions": torch.eye(3, 6).bool()},
    }[objective]
    plain = gradients(model, **inputs, output_attentions=True)
    monkeypatch.setattr(modeling_uniter, "LARGE_ACTIVATION", 0)
    monkeypatch.setattr(packing, "PADDING_WORTH_A_CALL", 0)
    assert_close(gradients(model, **inputs), plain, **CLOSE)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_the_packages_kernels_keep_results_and_hooks(monkeypatch):
    model, inputs, seen = UniterModel(tiny_config()).eval(), random_inputs(), []
    expected = model(**inputs).last_hidden_state
    monkeypatch.setattr(kernels, "FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    model.encoder.layer[0].intermediate["dense"].register_forward_hook(lambda _, __, output: seen.append(output))
    with torch.no_grad(), torch.profiler.profile() as profile:
        assert_close(model(**inputs).last_hidden_state, expected, **CLOSE)
    assert len(seen) == 1 and sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 12


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("recomputes", ["nothing", "activations", "layers"])
def test_the_packages_kernels_keep_the_gradients(recomputes, monkeypatch):
    model, inputs = UniterForPreTraining(tiny_config()).train(), random_inputs() | {"labels": LABELS}
    model.uniter.encoder.layer[0].output.dense.requires_grad_(False)
    expected = gradients(model, **inputs)
    monkeypatch.setattr(kernels, "FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    if recomputes != "nothing":
        monkeypatch.setattr(modeling_uniter, "LARGE_ACTIVATION", 0)
    if recomputes == "layers":
        model.gradient_checkpointing_enable()
    with torch.profiler.profile() as profile:
        assert_close(gradients(model, **inputs), expected, **CLOSE)
    assert sum(event.name == "_ProductBackward" for event in profile.events()) == 12


def test_travelling_files_call_nothing_private_of_torch():
    for path in Path(modeling_uniter.__file__).parent.glob("*.py"):
        assert not re.search(r"torch\.ops|torch[\w.]*\._|_hooks\b", path.read_text("utf-8")), path.name


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
def test_dropout_drops_its_share_independently(rate):
    values = torch.ones(501, 499, requires_grad=True)
    result = drop_out(values, rate, residual=torch.tensor(3.0))
    result.sum().backward()
    assert_close(values.grad, result.detach() - 3)
    dropped = (values.grad == 0).flatten().float()
    assert values.grad.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], abs=1e-4)
    for lane in range(4):
        assert dropped[lane::4].mean() == pytest.approx(rate, abs=0.006)
    assert abs(torch.corrcoef(torch.stack([dropped[1:], dropped[:-1]]))[0, 1]) < 0.01


def test_texts_and_photos_embedded_once_score_as_pairs_do():
    model, inputs = UniterForImageTextRetrieval(tiny_config()).eval(), random_inputs()
    photo = {name: value[:1] for name, value in inputs.items() if "region" in name}
    texts = {name: value for name, value in inputs.items() if name not in photo}
    pairs = texts | {name: value.expand(3, *value.shape[1:]) for name, value in photo.items()}
    scores = model.score_texts(model.embed_alone(texts), model.embed_alone(photo))
    assert_close(scores, model(**pairs).logits[:, 0], **CLOSE)


def test_the_variable_length_kernel_gets_each_examples_bounds(monkeypatch):
    def reference(query, key, value, query_bounds, key_bounds, longest_query, longest_key):
        assert query_bounds.dtype == key_bounds.dtype == torch.int32
        assert (query_bounds.diff().max(), key_bounds.diff().max()) == (longest_query, longest_key)
        owners = [torch.repeat_interleave(bounds.diff()) for bounds in (query_bounds, key_bounds)]
        heads_first = (part.transpose(0, 1) for part in (query, key, value))
        allowed = owners[0][:, None] == owners[1]
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, allowed).transpose(0, 1)

    model, inputs = UniterModel(tiny_config()).eval(), random_inputs((5, 2, 7), (3, 9, 1))
    expected = model(**inputs).pooler_output
    monkeypatch.setattr(packing, "has_variable_length_kernel", lambda query: True)
    monkeypatch.setattr(packing, "varlen_attn", kernel := mock.Mock(side_effect=reference))
    assert_close(model(**inputs, wanted_states=False).pooler_output, expected, **CLOSE)
    assert kernel.call_count == 2
    model.train()(**inputs)
    assert kernel.call_count == 2  # it has no dropout


def test_compiled_layers_have_one_graph_for_all_lengths():
    torch.compiler.reset()
    model, counter = UniterModel(tiny_config()).eval(), CompileCounter()
    sizes = [((5, 2, 7), (3, 9, 1)), ((4, 9, 3, 8, 6), (7, 7, 2, 9, 5)), ((9, 2), (9, 4))]
    expected = [model(**random_inputs(*size)).last_hidden_state for size in sizes]
    model.encoder.compile(backend=counter, fullgraph=True)
    assert_close([model(**random_inputs(*size)).last_hidden_state for size in sizes], expected, **CLOSE)
    assert counter.frame_count == 1
