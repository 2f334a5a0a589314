"""An original checkpoint, with the processor that using it needs."""

from typing import Any

from transformers import AddedToken, AutoTokenizer

from ..processing.processing_uniter import UniterProcessor
from ..runtime.files import PathLike
from ..tasks.registry import get_task
from .checkpoint_files import read_checkpoint_files
from .checkpoints import Config, KeyReport, build_original
from .region_records import UNITER_FEATURES

CASED_TOKENIZER = "google-bert/bert-base-cased"
CONVERTED = "Its weights were converted, not trained"


def open_original(
    checkpoint: PathLike, config: Config = None, answers: Any = None, tokenizer: PathLike = CASED_TOKENIZER
) -> tuple[Any, UniterProcessor, KeyReport]:
    model, report = build_original(read_checkpoint_files(checkpoint), config, answers)
    words = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    words.model_max_length, model.config.mask_token_id = model.config.max_position_embeddings, words.mask_token_id
    if model.task is not None:
        words.add_tokens([AddedToken(token, single_word=True) for token in get_task(model.task).added_tokens])
    return model, UniterProcessor(words, UNITER_FEATURES), report
