"""A checkpoint under another tokenizer."""

import copy
import logging
from dataclasses import replace

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..processing.model_names import TOKENIZER, model_folder
from ..processing.processing_uniter import UniterProcessor
from ..processing.vocabulary import require_own_tokenizer
from ..runtime.errors import UserError, refusals_as_mistakes
from .checkpoint import Checkpoint

logger = logging.getLogger(__name__)

ROLES = ("cls_token", "sep_token", "pad_token", "mask_token", "unk_token")
VOCABULARY_ROWS = "uniter.grounding.vocabulary.rows"
BY_WORD = (
    "word_embeddings.weight",
    "cls.predictions.bias",
    "cls.predictions.decoder.weight",
    "cls.predictions.decoder.bias",
)


def with_tokenizer(start: Checkpoint, name: str) -> Checkpoint:
    """A token that both have keeps its vector. A new one starts as the mean of the old tokens that spell it."""
    with refusals_as_mistakes(f"The tokenizer {name}", (ValueError, OSError)):
        new = AutoTokenizer.from_pretrained(model_folder(name, needs=TOKENIZER), trust_remote_code=False)
    require_own_tokenizer(new, name)
    if lacking := [role for role in ROLES[:-1] if getattr(new, role) is None]:
        raise UserError(f"The tokenizer {name} has no {lacking[0]}. Give one of BERT's kind.")
    new.model_max_length, config = start.config.max_position_embeddings, copy.deepcopy(start.config)
    sources = _sources(start.processor.tokenizer, new, config.vocab_size)
    ids, starts = (
        torch.tensor([i for part in sources for i in part]),
        torch.tensor([0, *map(len, sources[:-1])]).cumsum(0),
    )

    def rebuilt(table: torch.Tensor) -> torch.Tensor:
        rows = torch.nn.functional.embedding_bag(ids.clamp(max=len(table) - 1), table.view(len(table), -1), starts)
        return rows.view(-1, *table.shape[1:])

    state = {key: rebuilt(value) if key.endswith(BY_WORD) else value for key, value in start.state.items()}
    config.update({"vocab_size": len(sources), "pad_token_id": new.pad_token_id, "mask_token_id": new.mask_token_id})
    if config.is_grounded:
        rows = state[VOCABULARY_ROWS]
        state[VOCABULARY_ROWS] = torch.tensor(
            [int(rows[old[0]]) if len(old) == 1 and old[0] < len(rows) else 0 for old in sources]
        )
        config.entries["grounding"]["tokens"] = len(sources)
    own = start.processor
    processor = UniterProcessor(new, own.extractor, aligned=own.aligned, preferred=own.preferred)
    return replace(start, config=config, state=state, processor=processor)


def _sources(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase, rows: int) -> list[list[int]]:
    known = {token: index for token, index in old.get_vocab().items() if index < rows}
    known |= {getattr(new, role): index for role in ROLES if (index := getattr(old, f"{role}_id")) is not None}
    tokens = new.convert_ids_to_tokens(list(range(max(new.get_vocab().values()) + 1)))
    logger.info(
        "The model knows %d of the tokenizer's %d tokens.", sum(token in known for token in tokens), len(tokens)
    )

    def spelling(token: str | None) -> list[int]:
        text = new.convert_tokens_to_string([token]).removeprefix("##") if token else ""
        return old(text, add_special_tokens=False)["input_ids"] or [old.unk_token_id or 0]

    return [[known[token]] if token in known else spelling(token) for token in tokens]
