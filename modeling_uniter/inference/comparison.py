"""How far two models' figures differ, with an interval. A photo's rows rise and fall together, so photos are drawn."""

import numpy as np
from scipy import stats
from sklearn import config_context

from ..runtime.errors import UserError
from ..tasks.judgement import Judgement

RESAMPLES, RESAMPLES_AT_ONCE = 1000, 50


def paired_difference(first: Judgement, second: Judgement, photos: np.ndarray) -> dict[str, dict[str, float]]:
    """The first's figures minus the second's, with SciPy's percentile bootstrap. `photos` has each example's photo."""
    distinct, photo_of_row = np.unique(photos, return_inverse=True)
    if len(distinct) < 2 or len(first.credit) != len(second.credit):
        raise UserError("An interval needs at least two photos, and both models must read the same rows.")
    rows = np.arange(len(photos))

    def differences(drawn: np.ndarray) -> dict[str, float]:
        indices = rows.repeat(np.bincount(drawn, minlength=len(distinct))[photo_of_row])
        ours, theirs = first.figures(indices), second.figures(indices)
        return {name: ours[name] - theirs[name] for name in ours if name in theirs}

    values = differences(every := np.arange(len(distinct)))
    with config_context(skip_parameter_validation=True, assume_finite=True):
        interval = stats.bootstrap(
            (every,),
            lambda drawn: np.array(list(differences(drawn).values())),
            n_resamples=RESAMPLES,
            batch=RESAMPLES_AT_ONCE,
            vectorized=False,
            method="percentile",
            rng=0,
        ).confidence_interval
    bounds = zip(values.items(), np.ravel(interval.low).tolist(), np.ravel(interval.high).tolist(), strict=True)
    return {name: {"value": float(value), "low": low, "high": high} for (name, value), low, high in bounds}
