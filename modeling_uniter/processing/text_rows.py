"""The processor's texts as unpadded rows of tokens."""

import unicodedata
from collections.abc import Callable, Mapping

import torch
from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from .errors import UserError
from .nesting import depth, listed
from .padding import Row
from .text_layout import MOST_CHARACTERS, cut_text, join_segments, pad_text

logger = logging.get_logger(__name__)

PASSED_ON = ("add_special_tokens", "is_split_into_words", "return_offsets_mapping", "return_special_tokens_mask")


class TextRows:
    """It truncates by itself, since a tokenizer that was once told to would be saved with that setting."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: Mapping[str, object],
        limit: int,
        describe: Callable[[list[str]], torch.Tensor] | None = None,
    ) -> None:
        self.describe = describe
        self.tokenizer, self.warns = tokenizer, "truncation" not in options
        self.truncates = options.get("truncation", True) not in (False, None, "do_not_truncate")
        self.limit = limit if self.truncates else 4 * MOST_CHARACTERS
        self.options = {name: options[name] for name in PASSED_ON if name in options} | {"verbose": False}

    def __call__(self, text: object, choices: object) -> list[Row]:
        if self.options.get("is_split_into_words"):
            sentences = [text] if depth(text) == 1 else listed(text)
            texts: list[object] = [list(map(self._plain, listed(words)[:MOST_CHARACTERS])) for words in sentences]
        else:
            texts = list(map(self._plain, listed(text)))
        if not texts:
            raise UserError("`text` must be a string or a non-empty list of strings.")
        rows, lengths = self._alone(texts) if choices is None else self._with_choices(texts, choices)
        if self.warns and (cut := sum(length > self.limit for length in lengths)):
            logger.warning(f"Truncated {cut} texts to {self.limit} tokens.")
        if self.describe and choices is None:
            whole = [text if isinstance(text, str) else " ".join(map(str, listed(text))) for text in texts]
            rows = [row | {"text_features": one} for row, one in zip(rows, self.describe(whole), strict=True)]
        return rows

    def _plain(self, text: object) -> str:
        if not isinstance(text, str):
            raise UserError(f"A text must be a string, not {text!r:.60}.")
        if len(text) > MOST_CHARACTERS and not self.truncates:
            raise UserError(
                f"A text has {len(text):,} characters, and without `truncation` may have {MOST_CHARACTERS:,}."
            )
        return unicodedata.normalize("NFC", cut_text(text))  # as tables are read

    def _alone(self, texts: list[object]) -> tuple[list[Row], list[int]]:
        encoded = self.tokenizer(texts, **self.options, return_token_type_ids=True)
        ending = int(bool(self.options.get("add_special_tokens", True)))

        def shortened(values: list[int]) -> torch.Tensor:
            del values[self.limit - ending : len(values) - ending]
            return torch.tensor(values, dtype=torch.long)

        lengths = list(map(len, encoded["input_ids"]))
        return [{name: shortened(encoded[name][place]) for name in encoded} for place in range(len(texts))], lengths

    def _with_choices(self, texts: list[object], choices: object) -> tuple[list[Row], list[int]]:
        each = [listed(answers) for answers in ([choices] * len(texts) if depth(choices) < 2 else listed(choices))]
        if len(each) != len(texts) or not all(each):
            raise UserError(f"`choices` must hold a list of answers for each of the {len(texts)} texts.")
        bare = {"add_special_tokens": False, "verbose": False}
        rows, lengths = [], []
        for question, given in zip(self.tokenizer(texts, **self.options | bare)["input_ids"], each, strict=True):
            answers = self.tokenizer(list(map(self._plain, given)), **bare)["input_ids"]
            joined = [join_segments([question, answer], self.tokenizer, self.limit) for answer in answers]
            rows.append(pad_text(joined, self.tokenizer.pad_token_id))
            if self.describe:
                rows[-1]["text_features"] = self.describe(list(map(self._plain, given)))
            lengths += [len(question) + len(answer) + 3 for answer in answers]
        return rows, lengths
