import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import random_regions, tiny_config
from transformers import BertTokenizer

from modeling_uniter import PreTrainingCollator, UniterForPreTraining, UniterProcessor, load_examples
from modeling_uniter.data.sampling import Batch, mix

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(995))]
PROCESSOR = UniterProcessor(BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}))
MASK = 4


def collate(sizes, objective, seed=0, repeats=1, **options):
    """A batch of examples with these numbers of words and regions, and the same without masks."""
    rows = [
        {"image": str(place), "input_ids": list(range(5 + place, 5 + place + n))} for place, (n, _) in enumerate(sizes)
    ]
    examples = load_examples(
        "pretrain", rows, {str(place): random_regions(k, place) for place, (_, k) in enumerate(sizes)}
    )
    collator = PreTrainingCollator(PROCESSOR, tiny_config(vocab_size=len(WORDS)), **options)
    indices = np.tile(np.arange(len(sizes)), repeats)
    batch = Batch(indices, mix(seed, np.arange(len(indices))))
    return collator.collate(examples, batch, objective), collator.inputs(examples, indices)


def test_word_rates():
    masked, plain = collate([(100, 1)], "mlm", repeats=2000)
    chosen = masked["labels"] != -100
    seen, truth = masked["input_ids"][chosen], plain["input_ids"][chosen]
    assert chosen.sum() / 200_000 == pytest.approx(0.15, abs=0.003)
    shares = [(seen == MASK), (seen != MASK) & (seen != truth), (seen == truth)]
    assert [float(share.float().mean()) for share in shares] == pytest.approx([0.8, 0.1, 0.1], abs=0.008)
    assert seen.min() == MASK and len(seen.unique()) > 900


def test_region_rate():
    masked, _ = collate([(1, 100)], "mrfr", repeats=1000)
    assert masked["masked_regions"].float().mean() == pytest.approx(0.15, abs=0.004)


ragged = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=5)


@given(ragged, st.sampled_from(["mlm", "mrfr", "mrc", "mrc_kl"]), st.integers(0, 999))
def test_conditional_masking_touches_exactly_one_modality(sizes, objective, seed):
    masked, plain = collate(sizes, objective, seed)
    assert torch.equal(masked["region_features"], plain["region_features"])
    if objective == "mlm":
        chosen = masked["labels"] != -100
        assert "masked_regions" not in masked and chosen.any(1).all() and (plain["input_ids"][chosen] > MASK).all()
        assert torch.equal(torch.where(chosen, masked["labels"], masked["input_ids"]), plain["input_ids"])
    else:
        assert torch.equal(masked["input_ids"], plain["input_ids"])
        assert masked["masked_regions"].any(1).all() and plain["region_mask"][masked["masked_regions"]].all()


@pytest.mark.parametrize("objective", ["mlm", "mrfr"])
def test_joint_masking_touches_both(objective):
    masked, _ = collate([(30, 5)] * 3, objective, joint_masking=True)
    assert masked["masked_regions"].any() and (masked["input_ids"] == MASK).any()


@pytest.mark.parametrize(("swap", "text_share"), [("image", 0), ("text", 1), ("either", 0.5)])
def test_matching_negatives(swap, text_share):
    batch, plain = collate([(3, 2)] * 4, "itm", repeats=1000, swap=swap)
    new_text, new_photo = ((batch[name] != plain[name]).flatten(1).any(1) for name in ("input_ids", "region_features"))
    assert torch.equal(batch["labels"] == 0, new_text ^ new_photo) and not (new_text & new_photo).any()
    assert batch["labels"].float().mean() == pytest.approx(0.5, abs=0.03)
    assert new_text.sum() / (batch["labels"] == 0).sum() == pytest.approx(text_share, abs=0.04)


@pytest.mark.parametrize("objective", ["mrc", "mrc_kl"])
def test_a_batch_in_which_no_photo_has_class_probabilities_teaches_nothing(objective):
    regions = {"detected": random_regions(3, 0), "annotated": random_regions(3, 1, class_probs=None)}
    examples = load_examples("pretrain", [{"image": key, "input_ids": [5, 6]} for key in regions], regions)
    collator = PreTrainingCollator(PROCESSOR, tiny_config(vocab_size=len(WORDS)))
    inputs = collator.collate(examples, Batch(np.array([1]), np.array([0])), objective)
    assert not inputs["masked_regions"].any() and UniterForPreTraining(collator.config)(**inputs).loss == 0
