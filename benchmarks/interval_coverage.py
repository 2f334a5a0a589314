"""How often the interval of `uniter evaluate --against` covers a known difference, on synthetic predictions.

python benchmarks/interval_coverage.py

Photos differ in difficulty, in their number of rows and in which model they suit, so a photo's rows go together.
"""

import numpy as np

from modeling_uniter.inference.evaluating import paired_difference
from modeling_uniter.tasks.task import by_agreement

TRIALS, PHOTOS, DIFFERENCE = 1000, 200, 5.0


def covers(seed: int) -> bool:
    rng = np.random.default_rng(seed)
    photos = np.arange(PHOTOS).repeat(rng.integers(1, 9, PHOTOS))
    ease, lead = rng.uniform(0.3, 0.7, PHOTOS), DIFFERENCE / 100 + rng.uniform(-0.25, 0.25, PHOTOS)
    rights = (rng.random(len(photos)) < chance[photos] for chance in (ease + lead, ease))
    first, second = (by_agreement(right.tolist(), [True] * len(photos), []) for right in rights)
    interval = paired_difference(first, second, photos)["accuracy"]
    return interval["low"] <= DIFFERENCE <= interval["high"]


if __name__ == "__main__":
    print(f"{100 * np.mean(list(map(covers, range(TRIALS)))):.1f}% of {TRIALS} trials")
