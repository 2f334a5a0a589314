"""`uniter convert` as a function: an original checkpoint, with all that using it needs."""

import tempfile
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer

from ..data.files import PathLike
from ..processing.processing_uniter import UniterProcessor
from ..tasks.registry import get_task
from .checkpoint_files import read_checkpoint_files
from .checkpoints import Config, KeyReport, build_original
from .region_records import UNITER_FEATURES

CASED_TOKENIZER = "google-bert/bert-base-cased"


def open_original(
    checkpoint: PathLike, config: Config = None, answers: Any = None, tokenizer: PathLike = CASED_TOKENIZER
) -> tuple[Any, UniterProcessor, KeyReport]:
    model, report = build_original(read_checkpoint_files(checkpoint), config, answers)
    words = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    words.model_max_length, model.config.mask_token_id = model.config.max_position_embeddings, words.mask_token_id
    if model.task is not None:
        words.add_tokens([AddedToken(token, single_word=True) for token in get_task(model.task).added_tokens])
    return model, UniterProcessor(words, UNITER_FEATURES), report


def convert_checkpoint(
    checkpoint: PathLike,
    output_dir: PathLike,
    *,
    config: Config = None,
    answers: Any = None,
    tokenizer: PathLike = CASED_TOKENIZER,
    weights: PathLike | None = None,
) -> dict[str, Any]:
    """Write a checkpoint of the original release, VILLA or MMF as an ordinary one, and report on its keys.

    Args:
        checkpoint, config: As for `load_original_checkpoint`.
        answers: VQA's answer list; by default the run folder's ans2label.json.
        tokenizer: A local copy of the cased BERT tokenizer, for machines without the Hub.
        weights: The bottom-up detector to read photos with: a Hub name or a file.
    """
    folder = Path(output_dir).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ValueError(f"{output_dir} is not empty. Choose a new folder.")
    model, processor, report = open_original(checkpoint, config, answers, tokenizer)
    if weights is not None:
        processor.extractor = UNITER_FEATURES | {
            "weights": str(Path(weights).absolute() if Path(weights).exists() else weights)
        }
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as draft:
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
        for file in sorted(Path(draft).iterdir(), key=lambda file: file.name == "config.json"):  # it marks a checkpoint
            file.rename(folder / file.name)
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
