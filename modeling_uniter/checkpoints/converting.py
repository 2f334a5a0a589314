"""`uniter convert` as a function: an original checkpoint, with all that using it needs."""

from pathlib import Path

from ..model.transfer import summarise_weights
from ..original.checkpoints import CASED_TOKENIZER, Answers, Config, open_original
from ..original.region_records import UNITER_FEATURES
from ..runtime.files import PathLike
from ..runtime.outputs import OwnedFolder
from .cards import Origin, code, public_name, write_card
from .hub_files import CONFIG, PROCESSOR, WEIGHTS

CONVERTED = "Its weights were converted, not trained"
STORY = (
    f"{CONVERTED}, from a file in the format of the "
    "[original release](https://github.com/ChenRocks/UNITER) by Yen-Chun Chen, Linjie Li, Licheng Yu, Ahmed El Kholy, "
    "Faisal Ahmed, Zhe Gan, Yu Cheng and Jingjing Liu, or of its relatives VILLA and MMF. Credit for the weights "
    "belongs to whoever trained that file. The paper's figures were not measured on this conversion, and its "
    "extractor is a port of the original's detector, so results from raw photos may differ from them."
)
LICENCE = "The weights keep the terms under which their file was released, and those of its training data."


def convert_checkpoint(
    checkpoint: PathLike,
    output_dir: PathLike,
    *,
    config: Config = None,
    answers: Answers = None,
    tokenizer: PathLike = CASED_TOKENIZER,
    weights: PathLike | None = None,
) -> dict[str, object]:
    """Write a checkpoint of the original release, VILLA or MMF as an ordinary one, and report on its keys.

    Args:
        checkpoint, config: As for `load_original_checkpoint`.
        output_dir: Where to write it. Only an earlier conversion there is replaced.
        answers: VQA's answer list; by default the run folder's ans2label.json.
        tokenizer: A local copy of the cased BERT tokenizer, for machines without the Hub.
        weights: The bottom-up detector to read photos with: a Hub name or a file.
    """
    output = OwnedFolder(output_dir, "convert", [checkpoint, config, answers, tokenizer, weights])
    output.require_free([CONFIG, PROCESSOR, WEIGHTS])
    with output.draft() as draft:
        model, processor, report = open_original(checkpoint, config, answers, tokenizer)
        if weights is not None:
            processor.extractor = UNITER_FEATURES | {
                "weights": str(Path(weights).absolute() if Path(weights).exists() else weights)
            }
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
        facts = {"Converted from": code(public_name(str(checkpoint).partition("?")[0]))}
        if report.new:
            facts["Not in that file, and so untrained"] = code(summarise_weights(report.new))
        write_card(draft, Origin(STORY, facts, licence=LICENCE), str(Path(output_dir).absolute()))
        output.install(draft, last=CONFIG, stale=output.recorded_files())
    return {
        "output_dir": str(output_dir),
        "task": model.task,
        "class": type(model).__name__,
        "parameters": model.num_parameters(),
        "keys_loaded": len(report.loaded),
        "keys_unused": report.unused,
        "keys_unexplained": report.unexplained,
        "newly_initialised": report.new,
    }
