import numpy as np
import pytest
import torch
from support import tiny_config
from torch.nn import functional

from modeling_uniter.fitting.label_probe import fit_probe


def drawn(count, names):
    labels = torch.arange(count) % len(names)
    return functional.normalize(names[labels] + 0.1 * torch.randn(count, names.shape[1])), labels


@pytest.mark.parametrize("are_names_right", [True, False])
def test_names_count_as_far_as_the_rows_bear_them_out(are_names_right):
    names = functional.normalize(torch.randn(6, 32))
    (features, labels), (unseen, truth) = drawn(18, names), drawn(300, names)
    guess = 20 * (names if are_names_right else names.roll(1, 0))
    kept = labels < 5  # the last label has no row
    probe = fit_probe(features[kept], labels[kept], np.arange(15), guess, tiny_config(num_labels=6))
    is_right = functional.linear(unseen, **probe).argmax(1) == truth
    assert is_right[truth < 5].float().mean() > 0.9 and (is_right[truth == 5].float().mean() > 0.5) == are_names_right


def test_numbers_come_back_in_their_own_units():
    features = functional.normalize(torch.randn(60, 8))
    values, config = 1000 + 50 * features[:, 0], tiny_config(num_labels=1, problem_type="regression")
    probe = fit_probe(features, values, np.arange(60), torch.ones(1, 8), config)
    assert functional.linear(features, **probe)[:, 0].tolist() == pytest.approx(values.tolist(), abs=1)
