"""Token classification for modeling_uniter: a tag for each word of a sentence, given a photo.

A table has `image`, `text`, and `tags` with one for each word: a list, or text such as `O B-colour B-thing`.

    pip install examples/plugin
    uniter train token-classification --train tags.jsonl --images photos/ --output-dir tagger
    uniter evaluate tagger --data more_tags.jsonl --images photos/
    uniter predict tagger --image photo.jpg --text "a red bus"

In Python, after `import modeling_uniter`, it is `transformers.pipeline("uniter-token-classification", "tagger")`.
"""

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification
from transformers.modeling_outputs import TokenClassifierOutput

from modeling_uniter import (
    Collator,
    Column,
    Task,
    UniterConfig,
    UniterModel,
    UniterPreTrainedModel,
    UserError,
    list_of,
    register_task,
)

IGNORED = -100


class UniterForTokenClassification(UniterPreTrainedModel):
    """With `word_starts` (B,W: each word's first token), logits and labels are for words, and otherwise for tokens."""

    _auto_class = "AutoModelForTokenClassification"

    def __init__(self, config):
        super().__init__(config)
        self.uniter = UniterModel(self.config)
        self.classifier = torch.nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids,
        attention_mask=None,
        token_type_ids=None,
        region_features=None,
        region_positions=None,
        region_mask=None,
        word_starts=None,
        labels=None,
    ):
        encoded = self.uniter(input_ids, attention_mask, token_type_ids, region_features, region_positions, region_mask)
        logits = self.classifier(encoded.text_hidden_state)
        if word_starts is not None:
            logits = logits.take_along_dim(word_starts[..., None], 1)
        loss = None if labels is None else torch.nn.functional.cross_entropy(logits.float().transpose(1, 2), labels)
        return TokenClassifierOutput(loss, logits)


def words_of(examples, index):
    return (examples.values("text", [index])[0] or "").split()


def parse_tags(cell):
    return cell.split() if isinstance(cell, str) and not cell.lstrip().startswith("[") else list_of(str)(cell)


class TaggingCollator(Collator):
    def inputs(self, examples, indices):
        starts = [self.word_starts(examples, index) for index in indices]
        return super().inputs(examples, indices) | {"word_starts": pad_sequence(starts, batch_first=True)}

    def word_starts(self, examples, index):
        pieces = [len(self.processor.tokenizer.tokenize(word)) for word in words_of(examples, index)]
        if sum(pieces) + 2 > self.config.max_position_embeddings:
            raise UserError(f"{examples.where(index)}: the text is too long for the model. Split it.")
        return torch.tensor([1, *pieces[:-1]]).cumsum(0)  # [CLS] comes first

    def labels(self, examples, indices):
        rows = [[self.config.label2id[tag] for tag in tags] for tags in examples.values("tags", indices)]
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=IGNORED)


@register_task
class TokenClassification(Task):
    name = "token-classification"
    columns = (*Task.columns, Column("tags", pa.list_(pa.string()), parse_tags, target=True))
    model_class = UniterForTokenClassification
    collator_class = TaggingCollator
    labels_are_closed = True
    purpose = "tags each word of a sentence about a photo"
    reading = "[model.config.id2label[tag] for tag in logits[0].argmax(1).tolist()]"  # for the model card

    def prepare(self, examples):
        for index, tags in enumerate(examples.values("tags")):
            if not (words := words_of(examples, index)) or (tags is not None and len(tags) != len(words)):
                raise UserError(f"{examples.where(index)}: give `text`, and a tag for each of its {len(words)} words.")
        return examples

    def configure(self, examples, settings, previous):
        names = sorted({tag for tags in examples.values("tags") for tag in tags})
        if previous is not None and previous.label2id.keys() >= set(names):
            return {}
        return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}

    def decode(self, logits, examples, index, config):
        words = words_of(examples, index)
        scores, best = logits[: len(words)].softmax(1).max(1)
        return {"words": words, "tags": [config.id2label[tag] for tag in best.tolist()], "scores": scores.tolist()}

    def ranked(self, logits, examples, index, config, top_k):
        found = zip(*self.decode(logits, examples, index, config).values(), strict=True)
        return [{"word": word, "entity": tag, "score": score} for word, tag, score in found]

    def score(self, predictions, examples, config):
        predicted = np.concatenate([prediction["tags"] for prediction in predictions])
        return {"accuracy": 100 * float(np.mean(predicted == np.concatenate(examples.values("tags"))))}


AutoModelForTokenClassification.register(UniterConfig, UniterForTokenClassification)
