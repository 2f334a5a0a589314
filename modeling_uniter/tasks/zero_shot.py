"""Classifying by the classes' names alone, with a model that matches texts to photos."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from ..data.columns import separated
from ..data.examples import Examples
from ..model.configuration_uniter import UniterConfig
from ..model.losses import CONTRASTIVE_TEMPERATURE
from ..model.shortlist import Reranking, shortlist_of
from ..runtime.errors import UserError
from .classification import SINGLE, Classification, encoded_labels
from .collator import Collator
from .judgement import Judgement
from .labels import plain_label
from .running import EVALUATION_TOKENS, Network
from .task import Metrics, Record, label_fields
from .vectors import embed_photos, embed_texts, score_pairs

TEMPLATE = "a photo of {}"
MOST_LABELS = 10_000
PAIRS_AT_ONCE = 1 << 16
ALL_UP_TO, LABELS_IN_A_ROUND, MOST_SCORED = 16, 8, 64
DOUBT = 0.75  # how much further than any so far the joint model may raise a label, as a share of the range so far


def label_logits(
    model: Network, collator: Collator, examples: Examples, sentences: Sequence[str], tokens: int = EVALUATION_TOKENS
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows,labels twice: logits for a softmax, and the joint model's logits, which are NaN where it did not run.

    The shortlist's vectors rank every label. The joint model scores a photo's best, in rounds, while the next could
    still lead. The rest keep their order below those, as in search. A model with no shortlist scores every pair.
    """
    photos, count, reranking = len(examples.keys), len(sentences), Reranking.of(model.config)
    # One table in which the first rows have each label's text, and each photo, once.
    rows, firsts = np.arange(max(photos, count)), np.unique(examples.photos[:, 0], return_index=True)[1]
    table = examples.select(firsts[rows % photos]).with_column("text", pa.array(sentences).take(rows % count))
    table = table.with_column("image", examples.keys.take(rows % photos))
    joint, own = torch.full((photos, count), torch.nan), torch.from_numpy(examples.photos[:, 0].astype(np.int64))

    def score(chosen: torch.Tensor, labels: torch.Tensor) -> None:
        pairs = labels.flatten().numpy(), chosen.repeat_interleave(labels.shape[1]).numpy()
        joint[chosen[:, None], labels] = score_pairs(model, collator, table, *pairs, tokens).view(labels.shape)

    if not shortlist_of(model).is_fitted:
        for part in torch.arange(photos).split(PAIRS_AT_ONCE // count + 1):
            score(part, torch.arange(count).expand(len(part), -1))
        return joint[own], joint[own]
    texts = embed_texts(model, collator, table.select(np.arange(count)))
    scale = 1 / (reranking.weight if reranking.replaces else CONTRASTIVE_TEMPERATURE)
    rough = scale * embed_photos(model, collator, table) @ texts.T
    order, pending = rough.argsort(dim=1, descending=True, stable=True), torch.arange(photos)
    logits, step = rough.clone(), count if count <= ALL_UP_TO else LABELS_IN_A_ROUND
    for end in range(step, min(count, MOST_SCORED) + step, step):
        score(pending, order[pending, end - step : end])
        places = pending[:, None], order[pending, :end]
        changes = scale * reranking.weight * joint[places] - reranking.replaces * rough[places]
        least, most = changes.aminmax(dim=1)
        logits[pending] = rough[pending] + least[:, None]
        logits[places] = rough[places] + changes
        hope = rough[pending, order[pending, min(end, count - 1)]] + most + DOUBT * (most - least)
        if not len(pending := pending[hope > logits[places].amax(1)]):
            break
    return logits[own], joint[own]


class ZeroShot(Classification):
    """It reads and answers as `classification` does, so its own config stands in for the model's."""

    name = "retrieval"

    def __init__(self, labels: str | Sequence[object], template: str = TEMPLATE) -> None:
        given = separated(labels) if isinstance(labels, str) else [str(label).strip() for label in labels]
        names = list({plain_label(name): name for name in given if name}.values())
        if not 2 <= len(names) <= MOST_LABELS or "{}" not in template:
            raise UserError(f"Give 2 to {MOST_LABELS:,} different labels, and a template that holds {{}}.")
        self.names, self.sentences = names, [template.replace("{}", name.replace("_", " ")) for name in names]
        self.config = UniterConfig(problem_type=SINGLE, **label_fields(names))

    def check(self, collator: Collator, examples: Examples, targets: bool) -> None:
        if targets:
            self.require_targets(examples)
            encoded_labels(examples, self.config)

    def predict(
        self, model: Network, collator: Collator, examples: Examples, tokens: int, with_logits: bool = False
    ) -> list[Record]:
        logits, joint = label_logits(model, collator, examples, self.sentences, tokens)
        best, records = logits.argmax(1), []
        matches = joint[torch.arange(len(best)), best].sigmoid().tolist()
        for row, scores, place, match in zip(examples.rows(np.arange(len(best))), logits, best, matches, strict=True):
            shares = dict(zip(self.names, scores.softmax(0).tolist(), strict=True))
            shown = {"logits": dict(zip(self.names, scores.tolist(), strict=True))} if with_logits else {}
            records.append(
                {"id": row["id"], "label": self.names[place], "match": match, "probabilities": shares} | shown
            )
        return records

    def score(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Metrics:
        return super().score(predictions, examples, self.config)

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        return super().judge(predictions, examples, self.config)
