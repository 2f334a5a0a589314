"""The one check that a tokenizer belongs with a model's weights."""

import hashlib

from transformers import PreTrainedTokenizerBase

from .errors import UserError

CASED_WORDS = 28_996  # a model of the original code may have only the first of these, and refuses the others as it runs


def vocabulary_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Of the words and their ids. Tokens that were added later do not count."""
    size = tokenizer.vocab_size
    words = sorted((index, word) for word, index in tokenizer.get_vocab().items() if index < size)
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]


def require_own_tokenizer(
    tokenizer: PreTrainedTokenizerBase, name: object, vocab_size: int | None = None, digest: str | None = None
) -> None:
    """`vocab_size` is that of the model `name`, and `digest` what its processor recorded, where they are known."""
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):  # Transformers makes one of these if files are absent
        fault = "has no words: tokenizer.json is missing"
    elif vocab_size is not None and vocab_size < tokenizer.vocab_size != CASED_WORDS:
        fault = f"has {tokenizer.vocab_size:,} words, and the weights {vocab_size:,}"
    elif digest is not None and digest != vocabulary_digest(tokenizer):
        fault = "is not the one that was saved there: its vocabulary differs"
    else:
        return
    raise UserError(f"The tokenizer of {name} {fault}. Copy the model's own tokenizer files again.")
