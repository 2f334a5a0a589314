"""Prints the seconds of two epochs of the starter on rule-made questions, with the package of any checkout.

python second_epoch.py PHOTOS QUESTIONS CHECKOUT
"""

import importlib
import os
import sys
import tempfile
import time

from torch.optim.optimizer import register_optimizer_step_post_hook

BATCH = 32

if __name__ == "__main__":
    photos, count, checkout = sys.argv[1:]
    sys.path.insert(0, checkout)
    uniter = importlib.import_module("modeling_uniter")
    keys, steps = sorted(os.listdir(photos))[:BATCH], max(int(count) // BATCH, 2)
    rows = [
        {"image": keys[n % len(keys)], "text": f"How many people stand behind number {n}?", "answers": [str(n % 4)]}
        for n in range(steps * BATCH)
    ]
    ends: list[float] = []
    register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as scratch:
        options = {"max_steps": 2 * steps, "batch_size": BATCH, "save_strategy": "no"}
        uniter.train_model("vqa", rows, model="starter", images=photos, output_dir=scratch, **options)
    print((ends[steps - 1] - ends[0]) * steps / (steps - 1), ends[-1] - ends[-1 - steps])  # the first update warms up
