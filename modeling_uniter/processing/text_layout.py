"""Token ids to the model's text inputs: special tokens, types, truncation and padding."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

# The types of a question, an answer and a rationale. Type 1 belongs to regions.
SEGMENT_TYPES = (0, 2, 3)

MOST_CHARACTERS = 20_000

TextRow = tuple[list[int], list[int]]


def cut_text(text: str) -> str:
    """The start of a text, long enough for any limit on tokens. Tokenising all of a huge one would take gigabytes."""
    return text if len(text) <= MOST_CHARACTERS else text.lstrip()[:MOST_CHARACTERS]


def join_segments(
    segments: Sequence[Sequence[int]], tokenizer: PreTrainedTokenizerBase, limit: int, separators_lead: bool = True
) -> TextRow:
    """Ids and types of CLS, then each segment and a SEP. Beyond `limit` tokens, the longest segments lose their ends.

    A SEP between two segments takes the type of the one that it leads into, as in VCR's fine-tuning, or of the one
    that it ends, as in its second-stage pre-training.
    """
    room = max(limit - len(segments) - 1, 0)
    kept = [min(len(segment), room) for segment in segments]
    while sum(kept) > room:
        kept[kept.index(max(kept))] -= 1
    ids, types = [tokenizer.cls_token_id], [SEGMENT_TYPES[0]]
    for place, (segment, length) in enumerate(zip(segments, kept, strict=True)):
        separator_place = min(place + separators_lead, len(segments) - 1)
        ids += [*segment[:length], tokenizer.sep_token_id]
        types += [SEGMENT_TYPES[place]] * length + [SEGMENT_TYPES[separator_place]]
    return ids, types


def pad_text(rows: Sequence[TextRow], pad_id: int) -> dict[str, torch.Tensor]:
    def padded(sequences: list[list[int]], value: int) -> torch.Tensor:
        tensors = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
        return pad_sequence(tensors, batch_first=True, padding_value=value)

    return {
        "input_ids": padded([ids for ids, _ in rows], pad_id),
        "attention_mask": padded([[1] * len(ids) for ids, _ in rows], 0),
        "token_type_ids": padded([types for _, types in rows], 0),
    }


def pad_choices(questions: Sequence[Sequence[TextRow]], pad_id: int) -> dict[str, torch.Tensor]:
    """B,C,T inputs. Questions with fewer choices are filled with empty rows."""
    most = max(map(len, questions))
    rows = [row for choices in questions for row in [*choices, *[([], [])] * (most - len(choices))]]
    return {name: tensor.unflatten(0, (-1, most)) for name, tensor in pad_text(rows, pad_id).items()}
