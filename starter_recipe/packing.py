"""A run's model as a file of the package: its rounded differences from the weights that it began with."""

import json
from pathlib import Path

import numpy as np
import torch

from modeling_uniter.checkpoints.checkpoint import State
from modeling_uniter.checkpoints.loading import read_checkpoint
from modeling_uniter.checkpoints.starter import CENTRE, DESCRIPTION, STEP, unpack

# Rounding levels to a standard deviation: of a change to a weight, and of a weight that the start lacks.
CHANGE_LEVELS, NEW_LEVELS = 2, 6
KEPT_EXACTLY = 40_000  # values: a smaller table takes little room
REQUIRED = ("name", "backbone", "detector")  # the starter takes any other settings of its extractor
LEARNT_FROM = {
    "pretrain": (
        "It was pre-trained with the paper's objectives (masked words, masked regions' features and classes, matching "
        "and word-region alignment) on captions and rule-made sentences"
    ),
    "referring": "It is the pre-trained starter, fine-tuned on people's referring phrases and rule-made ones",
    "vqa": "It is the pre-trained starter, fine-tuned on people's questions and rule-made ones",
}
PURPOSES = {"pretrain": "matches sentences to photos and fills in masked words, and is a start for fine-tuning"}
STORY = (
    "This is the starter of modeling_uniter. {}, about COCO's photos. Some 2,100 of those were seen; the other "
    "118,000 are known only by the boxes that people drew. It reads English. It counts and places the 80 classes of "
    "its detector well, and other things less surely.\n\nThose photos are of COCO's train2017 and val2017. So they "
    "overlap COCO's own validation sets, the Karpathy splits, the validation sets of VQA v1, VQA v2, OK-VQA and "
    "A-OKVQA, Visual Genome, GQA, and SugarCrepe, VALSE, VSR and POPE. Referring was trained on the training split of "
    "RefCOCO and RefCOCO+, and on the validation and test splits of RefCOCOg. A score on those official sets is not a "
    "clean one. The results below are of photos that it has not seen, though its detector was trained on those of "
    "RefCOCO."
)
CREDITS = (
    "Photos, boxes and captions: COCO (Lin et al. 2014; Chen et al. 2015; annotations under CC BY 4.0, each photo "
    "under its own Flickr licence). Questions: VQA v1 and v2 (Antol et al. 2015; Goyal et al. 2017; CC BY 4.0), VQA-X "
    "(Park et al. 2018), OK-VQA (Marino et al. 2019) and A-OKVQA (Schwenk et al. 2022; Apache 2.0). Statements: VSR "
    "(Liu et al. 2023; Apache 2.0). Phrases: RefCOCO and RefCOCO+ (Kazemzadeh et al. 2014; Yu et al. 2016) and "
    "RefCOCOg (Mao et al. 2016). It holds no photo, caption or question. The base model, SigLIP 2 and DETR are under "
    "Apache 2.0."
)


def pack(run: Path, path: Path, parent: tuple[Path, Path] | None = None) -> None:
    """`parent` is the run that this one descends from, and the file that it was packed into."""
    checkpoint, (base, stated) = read_checkpoint(run), unpack(parent[1] if parent else None)
    model, extractor = checkpoint.whole(), dict(checkpoint.processor.extractor or {})
    start: State = read_checkpoint(parent[0]).state if parent else base
    arrays: dict[str, np.ndarray] = {}
    for name, weight in model.state_dict().items():
        if name not in (model._tied_weights_keys or {}) and not (name in start and torch.equal(weight, start[name])):
            arrays |= _rounded(name, weight.float() - base.get(name, 0), CHANGE_LEVELS if name in base else NEW_LEVELS)
    config = model.stored_config()
    config.name_or_path = ""  # it would tell of the machine
    config.update({"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "training_inputs": None})
    description = {
        "config": config.to_dict(),
        "extractor": {name: extractor[name] for name in REQUIRED},
        "preferred": {
            name: value for name, value in extractor.items() if not name.startswith(REQUIRED) or name.endswith("size")
        },
        "origin": {
            "story": STORY.format(LEARNT_FROM[str(model.task)]),
            "licence": CREDITS,
            "purpose": PURPOSES.get(str(model.task)),
        },
        "text_model": stated["text_model"],
    } | ({"parent": parent[1].name} if parent else {})
    arrays[DESCRIPTION] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    np.savez_compressed(path, allow_pickle=False, **arrays)


def _rounded(name: str, change: torch.Tensor, levels: int) -> dict[str, np.ndarray]:
    if change.ndim < 2 or change.numel() <= KEPT_EXACTLY:
        return {name: change.numpy()}
    centre, is_used = change.mean(0), change.any(1)
    if not is_used.all() and not name.endswith("vectors"):  # rows that no update reached stay as they were
        centre = 0 * centre
    step = torch.maximum(
        (change - centre)[is_used].std(0, correction=0) / levels, (change - centre).abs().amax(0) / 127
    )
    step = step.clamp(min=1e-12)
    rounded = ((change - centre) / step).round().to(torch.int8)
    return {name: rounded.numpy(), name + STEP: step.numpy(), name + CENTRE: centre.numpy()}
