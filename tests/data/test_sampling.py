from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from modeling_uniter import load_examples
from modeling_uniter.data.sampling import NONE, Negatives, cut_by_tokens, fixed_batches, mix, token_batches

all_lengths = st.lists(st.integers(1, 120), min_size=1, max_size=200).map(np.array)


@given(all_lengths, st.integers(1, 600), st.integers(0, 99))
def test_token_batches_keep_the_budget_and_drop_nothing(lengths, budget, seed):
    count = len(cut_by_tokens(lengths, budget))
    stream = token_batches(len(lengths), lambda batch: lengths[batch.indices], budget, seed)
    for _ in range(2):
        epoch = [batch.indices for batch, _ in islice(stream, count)]
        assert sorted(np.concatenate(epoch)) == list(range(len(lengths)))
        assert all(len(batch) == 1 or lengths[batch].max() * len(batch) <= budget for batch in epoch)
        assert sum(lengths[batch].max() * (len(batch) + 1) <= budget for batch in epoch) <= 1  # the rest are full


@given(st.integers(1, 40), st.integers(1, 50))
def test_fixed_batches_use_every_example_equally(size, batch_size):
    batches = [batch for batch, _ in islice(fixed_batches(size, batch_size, 0), size)]
    assert np.bincount(np.concatenate([batch.indices for batch in batches])).tolist() == [batch_size] * size
    assert len({seed for batch in batches for seed in batch.seeds}) == size * batch_size


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=25), st.integers(0, 99))
def test_a_negative_is_never_a_true_pair(pairs, seed):
    photos, captions = (np.unique(column, return_inverse=True)[1] for column in zip(*pairs, strict=True))
    true, rows = set(zip(photos, captions, strict=True)), np.arange(len(pairs))
    negatives = Negatives(photos, captions)
    drawn = (draw(rows, mix(seed, rows)) for draw in (negatives.wrong_photos, negatives.wrong_captions))
    for row, photo, other in zip(rows, *drawn, strict=True):
        wrong_photos = {p for p in photos if (p, captions[row]) not in true}
        wrong_rows = {r for r in rows if (photos[row], captions[r]) not in true}
        assert photo in (wrong_photos or {NONE}) and other in (wrong_rows or {NONE})


@given(st.sampled_from(["single", "pairs", "ring"]), st.integers(20, 60), st.floats(0.1, 0.5), st.integers(0, 99))
def test_photos_set_aside_are_never_trained_on(shape, count, fraction, seed):
    keys = [str(index) for index in np.random.default_rng(seed).permutation(2 * count)]
    if shape == "single":
        examples = load_examples("pretrain", [{"image": key, "text": ["a", "b"]} for key in keys])
    else:
        pairs = list(zip(keys, [*keys[1:], keys[0]], strict=True))[:: 2 if shape == "pairs" else 1]
        examples = load_examples("nlvr2", [{"images": pair, "text": "a"} for pair in pairs])
    kept, aside = examples.split_by_photo(fraction, seed)
    assert not set(kept.keys.to_pylist()) & set(aside.keys.to_pylist())
    assert abs(len(aside.keys) - fraction * len(keys)) <= 1.5
    assert len(examples) - len(kept) - len(aside) == (2 if shape == "ring" else 0)
