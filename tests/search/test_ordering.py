from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from modeling_uniter.search.ordering import MARGIN, _scores_where_they_matter


def scored(whole, dual, joint, count, tells_dual_scores=True):
    """The scores, and the places that the joint model saw. A pair is its own place."""
    seen = []
    model = SimpleNamespace(
        tells_dual_scores=tells_dual_scores,
        dual_scores=lambda places: dual[list(places)],
        joint_scores=lambda places: joint[[seen.append(place) or place for place in places]],
    )
    return _scores_where_they_matter(model, whole, int, count)[0], seen


@given(st.integers(1, 128), st.integers(1, 140), st.floats(-3, 3), st.booleans(), st.integers(0, 99))
def test_no_hit_is_lost_while_gains_stay_within_the_margin(length, count, shift, tells_dual_scores, seed):
    torch.manual_seed(seed)
    whole = torch.randn(length).sort(descending=True).values
    dual = whole + shift + MARGIN * torch.rand(length)
    joint = dual - 2 * shift + MARGIN * torch.rand(length)
    scores, seen = scored(whole, dual, joint, count, tells_dual_scores)
    hits = min(count, length)
    assert scores.topk(hits).values.equal(joint.topk(hits).values) and len(seen) == len(set(seen))


def test_the_joint_model_goes_as_deep_as_it_has_a_say():
    whole = -torch.arange(128) / 10
    assert len(scored(whole, whole, whole, 10)[1]) <= 12
    gains = torch.full((128,), -4.0).index_fill(0, torch.tensor([3, 50]), 2)
    scores, seen = scored(whole, whole, whole + gains, 10)
    assert scores.topk(2).indices.tolist() == [3, 50] and len(seen) < 128
