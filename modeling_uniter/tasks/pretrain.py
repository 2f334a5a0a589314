"""Pre-training on captions, and each objective's validation figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from ..data.columns import IMAGE, TEXT, Column
from ..data.examples import Examples
from ..data.sampler import Batch, cut_by_tokens
from ..data.seeding import mix
from ..model.configuration_uniter import UniterConfig
from ..model.pretraining_head import UniterForPreTraining
from ..model.task_model import IGNORED, mean_or_zero
from ..model.transfer import REGION_PROJECTION
from .anchoring import anchor_region_projection
from .collator import Inputs
from .pretraining_collator import PreTrainingCollator
from .running import forward, run_batches
from .settings import Settings
from .soft_losses import softmax_divergence
from .task import SHARED_COLUMNS, Metrics, Record, Task

CAPTION_COLUMNS: tuple[Column, ...] = (IMAGE, replace(TEXT, one_example_each=True), *SHARED_COLUMNS)
OBJECTIVE_SETTINGS = (
    *("objectives", "word_mask_rate", "region_mask_rate", "joint_masking"),
    *("negative_rate", "hard_negative_rate", "swap", "wra_weight", "anchored_start", "centred_boxes"),
)
VALIDATION_SEED = 0
# Each figure's sum over a batch, and the count to divide by.
Sums = dict[str, tuple[float, int]]


class PreTraining(Task):
    name = "pretrain"
    columns = CAPTION_COLUMNS
    model_class = UniterForPreTraining
    collator_class = PreTrainingCollator
    metric_class = "Accuracy"
    settings: ClassVar[tuple[str, ...]] = (*OBJECTIVE_SETTINGS, "linear_steps")
    matches = True
    purpose = "tells whether a sentence fits a photo, fills in masked words, and is a start for fine-tuning"
    reading = "logits.softmax(1)[0, 1].item()"

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> dict[str, Any]:
        return {"num_region_classes": examples.num_classes} if examples.num_classes else {}

    def anchor(self, model: Any, collator: Any, examples: Examples, new_weights: Sequence[str]) -> None:
        if REGION_PROJECTION in new_weights:
            anchor_region_projection(model, collator, examples)

    def metric_names(self, collator: PreTrainingCollator, examples: Examples) -> list[str]:
        names = [f"{objective}_{figure}" for objective in collator.mix(examples) for figure in ("loss", "accuracy")]
        return [name for name in names if name != "mrfr_accuracy"]

    def soft_loss(
        self, student: torch.Tensor, teacher: torch.Tensor, temperature: float, objective: str, config: UniterConfig
    ) -> torch.Tensor:
        if objective == "mrfr":
            return mean_or_zero((student - teacher).square())
        return softmax_divergence(student, teacher, temperature) / (student.shape[1] if objective == "mrc_kl" else 1)

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        return {"match_probability": float(logits.softmax(0)[1])}

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        return [{"label": "match", "score": float(logits.softmax(0)[1])}]

    def evaluate(self, model: Any, collator: PreTrainingCollator, examples: Examples, tokens: int) -> Metrics:
        """The masks and negatives are the same at every call, so figures are comparable across checkpoints."""
        wanted = collator.mix(examples)
        runnable = {name: ratio for name, ratio in wanted.items() if name in getattr(model, "objectives", wanted)}
        collator = replace(collator, joint_masking=False, hard_negative_rate=0.0, objectives=runnable or wanted)
        indices = np.arange(len(examples))
        batches = [
            (objective, Batch(indices[places], mix(VALIDATION_SEED, places)))
            for objective in collator.objectives
            for places in cut_by_tokens(collator.lengths(examples, indices), tokens // (2 if objective == "itm" else 1))
        ]

        def work(job: tuple[str, Batch]) -> Sums:
            objective, batch = job
            if objective == "itm":  # every pair once as it is and once mismatched
                pairs = zip(*(collator.draw_pairs(examples, batch, rate) for rate in (0, 1)), strict=True)
                inputs = collator.matching_inputs(examples, *map(np.concatenate, pairs))
            else:
                inputs = collator.collate(examples, batch, objective)
            return _validation_sums(objective, inputs, forward(model, inputs))

        totals: dict[str, float] = {}
        counts: Counter[str] = Counter()
        for sums in run_batches(model, batches, work):
            for name, (total, count) in sums.items():
                totals[name] = totals.get(name, 0) + total
                counts[name] += count
        return {name: total / counts[name] for name, total in totals.items() if counts[name]}


def _validation_sums(objective: str, inputs: Inputs, output: Any) -> Sums:
    logits = output.logits.float().cpu()
    count = len(logits)
    # ITM's loss is reported without the alignment term.
    loss = count * float(functional.cross_entropy(logits, inputs["labels"]) if objective == "itm" else output.loss)
    if objective == "mrfr":
        return {"mrfr_loss": (loss, count)}
    if objective == "itc":
        found = inputs["labels"][torch.arange(count), logits.argmax(1)]
        return {"itc_loss": (loss, count), "itc_accuracy": (100.0 * int(found.sum()), count)}
    sums = {}
    if objective == "mlm":
        truth = inputs["labels"][inputs["labels"] != IGNORED]
    elif objective == "itm":
        truth = inputs["labels"]
        if output.get("wra_distance") is not None:
            for name, label in (("wra_matched_distance", 1), ("wra_mismatched_distance", 0)):
                sums[name] = (float(output.wra_distance.cpu()[truth == label].sum()), int((truth == label).sum()))
    else:
        probs = inputs["region_labels"][inputs["masked_regions"]]
        truth = probs.argmax(1) if objective == "mrc_kl" else probs[:, 1:].argmax(1) + 1
        loss *= logits.shape[1] if objective == "mrc_kl" else 1  # the KL of a region, not of a region and class
    hits = 100.0 * int((logits.argmax(1) == truth).sum())
    return {f"{objective}_loss": (loss, count), f"{objective}_accuracy": (hits, count)} | sums
