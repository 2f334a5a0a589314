import numpy as np
import ot
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modeling_uniter import word_region_alignment

ragged = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 20)), min_size=1, max_size=4)


def align(sizes, seed, **options):
    """Each example's distance, plan and cost without padding, with POT's uniform marginals."""
    generator = torch.Generator().manual_seed(seed)
    masks = [torch.arange(max(lengths)) < torch.tensor(lengths)[:, None] for lengths in zip(*sizes, strict=True)]
    states = [
        torch.randn(*mask.shape, 8, generator=generator).masked_fill(~mask[..., None], torch.nan) for mask in masks
    ]
    result = word_region_alignment(*states, *masks, **options)
    assert not result.plan[~(masks[0][:, :, None] & masks[1][:, None])].any()
    for (words, regions), distance, plan, cost in zip(sizes, *result, strict=True):
        plan, cost = (matrix[:words, :regions].double().numpy() for matrix in (plan, cost))
        yield float(distance), plan, cost, (ot.unif(words), ot.unif(regions))


@settings(max_examples=12)
@given(ragged, st.integers(0, 999))
def test_default_iterations_are_near_sinkhorn(sizes, seed):
    for distance, _, cost, marginals in align(sizes, seed):
        plan = ot.sinkhorn(*marginals, cost, reg=0.5 / 50, numItermax=20_000, stopThr=1e-7, warn=False)
        assert abs(distance - (plan * cost).sum()) < 5e-3


@settings(max_examples=12)
@given(ragged, st.integers(0, 999))
def test_converges_to_the_exact_sparse_plan(sizes, seed):
    for distance, plan, cost, marginals in align(sizes, seed, iterations=5000):
        exact, log = ot.emd2(*marginals, cost, log=True)
        assert abs(distance - exact) < 1e-4
        np.testing.assert_allclose(plan.sum(1), marginals[0], atol=1e-4)
        np.testing.assert_allclose(plan.sum(0), marginals[1], atol=1e-4)
        slack = cost - log["u"][:, None] - log["v"]
        if not ((slack > 1e-9) & (slack < 2e-3)).any():  # no near-ties
            assert (plan > 1e-4).sum() <= 2 * max(plan.shape) - 1


def test_stays_in_float32_under_autocast():
    words, regions = torch.randn(2, 5, 8), torch.randn(2, 9, 8)
    with torch.autocast("cpu", torch.bfloat16):
        inside = word_region_alignment(words, regions)
    assert torch.equal(inside.plan, word_region_alignment(words, regions).plan)
