import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FEATURES, random_inputs, tiny_config
from torch.testing import assert_close

from modeling_uniter import UniterConfig, UniterForPreTraining, UniterModel

ragged = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5)


@given(ragged, st.sampled_from(["sdpa", "eager"]))
def test_results_ignore_padding_and_batch_mates(sizes, attention):
    model = UniterModel(tiny_config(attn_implementation=attention)).eval()
    inputs = random_inputs(*zip(*sizes, strict=True))
    inputs["region_features"][inputs["region_mask"] == 0] = torch.nan
    together = model(**inputs)
    for row, (words, regions) in enumerate(sizes):
        alone = model(**{name: x[row, None, : regions if "region" in name else words] for name, x in inputs.items()})
        assert_close(together.text_hidden_state[row, :words], alone.text_hidden_state[0], atol=1e-4, rtol=1e-4)
        assert_close(together.region_hidden_state[row, :regions], alone.region_hidden_state[0], atol=1e-4, rtol=1e-4)
        assert_close(together.pooler_output[row], alone.pooler_output[0], atol=1e-4, rtol=1e-4)


def test_linear_layers_see_real_tokens_only():
    model, rows = UniterModel(tiny_config()), []
    for module in model.encoder.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[:-1].numel()))
    model(**random_inputs((5, 2, 7), (3, 6, 1)))
    assert rows == [24] * 12
    rows.clear()
    model(**random_inputs((5, 2, 7), (3, 6, 1)), wanted_states=False)
    assert rows == [24] * 6 + [3, 24, 24, 3, 3, 3]


def test_states_and_attentions_come_back_padded():
    model, inputs = UniterModel(tiny_config()).eval(), random_inputs()
    output = model(**inputs, output_attentions=True, output_hidden_states=True)
    real = torch.cat([inputs["attention_mask"], inputs["region_mask"]], dim=1).float()
    assert [states.shape for states in output.hidden_states] == [(3, 13, 16)] * 3
    assert_close(output.hidden_states[-1], model(**inputs).last_hidden_state, atol=1e-5, rtol=1e-5)
    for weights in output.attentions:
        assert_close(weights.sum(3), real[:, None].expand(3, 2, 13))
        assert not (weights * (1 - real[:, None, None])).any()


def test_gradient_checkpointing_gives_the_same_gradients():
    model, gradients = UniterForPreTraining(tiny_config()).train(), []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(**random_inputs(), labels=torch.tensor([1, 0, 1])).loss.backward()
        gradients.append(model.uniter.img_embeddings.img_linear.weight.grad.clone())
        model.gradient_checkpointing_enable()
    assert model.is_gradient_checkpointing
    assert_close(*gradients)


@pytest.mark.parametrize("width", [8, 16, 24])
def test_ties_and_biases_survive_saving_and_resizing(tmp_path, width):
    model = UniterForPreTraining(tiny_config(region_feature_size=width))
    torch.nn.init.normal_(model.feat_regress.bias)
    model.resize_token_embeddings(130, mean_resizing=False)
    model.save_pretrained(tmp_path)
    loaded = UniterForPreTraining.from_pretrained(tmp_path)
    assert loaded.feat_regress.weight is loaded.uniter.img_embeddings.img_linear.weight
    assert loaded.cls["predictions"].decoder.weight is loaded.get_input_embeddings().weight
    assert loaded.feat_regress.bias.shape == (width,) and loaded.cls["predictions"].bias.shape == (130,)
    assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": torch.full((3, 7), 120)}, "Token id 120"),
        ({"region_features": torch.zeros(3, 6, FEATURES + 1)}, f"batch, regions, {FEATURES}"),
        ({"region_positions": None}, "region_positions"),
        ({"attention_mask": torch.ones(3, 2)}, "does not fit"),
        ({"attention_mask": torch.zeros(3, 7), "region_mask": torch.zeros(3, 6)}, "neither words nor regions"),
    ],
)
def test_bad_inputs_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        UniterModel(tiny_config())(**(random_inputs() | change))


def test_a_newer_checkpoint_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        UniterConfig(format_version=99)
