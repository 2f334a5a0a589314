"""Fine-tuning on a few labelled product photos, without their titles."""

import random
from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold

from modeling_uniter import predict, train_model

from .data import Data, Line

LABELS, LABELLED = ("product_type", "colour", "gender"), 200
PROMPTS = {
    "product_type": "a photo of {}",
    "colour": "a photo of a {} product",
    "gender": "a photo of a product for {}",
}


def fine_tuned(data: Data) -> Iterator[Line]:
    every, rows = data.rows("fashion/rows.jsonl", "train"), data.rows("fashion/rows.jsonl")
    taught = random.Random(0).sample(every, LABELLED)
    store = data.store("fashion", taught + rows)
    known, looks = (data.looks(store, (row["image"] for row in part)) for part in (taught, rows))
    scores = []
    for label in LABELS:
        table = [{"image": row["image"], "label": row[label]} for row in taught]
        train_model("classification", table, regions=store, output_dir=(model := data.work / label), overwrite=True)
        ours = [record["label"] for record in predict(model, [{"image": row["image"]} for row in rows], regions=store)]
        names = np.array(sorted({row[label] for row in every}))
        zero_shot = names[(looks @ data.extractor.text_vectors(list(map(PROMPTS[label].format, names))).T).argmax(1)]
        search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1, 10, 100, 1000]}, cv=KFold(5))
        probed = search.fit(known.numpy(), [row["label"] for row in table]).predict(looks.numpy())
        scores.append(
            [100 * np.mean(np.array(one) == [row[label] for row in rows]) for one in (ours, zero_shot, probed)]
        )
    ours, *theirs = np.mean(scores, axis=0).tolist()
    for rival, score in zip(("SigLIP 2, zero-shot", "A logistic regression on its vectors"), theirs, strict=True):
        yield Line(f"Three product labels from {LABELLED} photos, mean", len(rows), ours, rival, score)
