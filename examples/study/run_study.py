"""An objective of one's own against the paper's, over three seeds, to a LaTeX table.

python examples/study/run_study.py OUTPUT_DIR [STUDY]
"""

import argparse
from pathlib import Path

import torch

from modeling_uniter import Objective, register_objective, run_ablation


@register_objective
class Mirror(Objective):
    """Half of the scenes have left and right exchanged under their captions, and ITM's head must tell which."""

    name = "mirror"

    def batch(self, collator, examples, batch):
        inputs, is_true = collator.inputs(examples, batch.indices), torch.tensor(batch.seeds % 2 == 0)
        places = inputs["region_positions"]
        mirrored = places.clone()
        mirrored[..., 0], mirrored[..., 2] = 1 - places[..., 2], 1 - places[..., 0]
        return inputs | {"region_positions": places.where(is_true[:, None, None], mirrored), "labels": is_true.long()}

    def loss(self, model, inputs, labels):
        logits = model.itm_output(model.uniter(**inputs).pooler_output)
        return torch.nn.functional.cross_entropy(logits, labels), logits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("study", nargs="?", default=Path(__file__).with_name("study.yaml"))
    given = parser.parse_args()
    run_ablation(given.study, given.output_dir)
    print((given.output_dir / "ablation.tex").read_text(encoding="utf-8"))
