"""VQA, beside a small generative model."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from modeling_uniter import evaluate_model, predict
from modeling_uniter.processing.extractor_base import has_fast_bfloat16
from modeling_uniter.tasks.vqa import answer_accuracy

from .data import Data, Line, Row
from .pointing import present_and_absent

RIVAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "{}\nGive a very brief answer."


def vqa(data: Data) -> Iterator[Line]:
    rows = sorted(data.rows("coco/vqa_v1.jsonl"), key=itemgetter("image"))
    if not (saved := data.work / "rival_answers.json").exists():  # they take longer than all the rest
        saved.write_text(json.dumps(list(rival_answers(data, rows))), encoding="utf-8")
    answers = zip(json.loads(saved.read_text(encoding="utf-8")), rows, strict=True)
    theirs = 100 * float(np.mean([answer_accuracy(answer, [row["answer"]]) for answer, row in answers]))
    columns = {"text": "question", "answers": "answer"}
    ours = evaluate_model(
        "starter", rows, regions=data.store("coco", rows), task="vqa", columns=columns, list_separator="none"
    )
    yield Line("VQA", len(rows), ours["accuracy"], "SmolVLM-256M, without image splitting", theirs)


def presence(data: Data) -> Iterator[Line]:
    for title, store, present, absent in present_and_absent(data):
        for test, rows, question, answer in (
            ("Yes to a present thing", present, "Is there a {}?", "yes"),
            ("No to an absent one", absent, "Is there a {}?", "no"),
            ("0 of an absent one", absent, "How many {}s are there?", "0"),
        ):
            asked = [{"image": row["image"], "text": question.format(row["name"])} for row in rows]
            right = [record["answer"] == answer for record in predict("starter", asked, regions=store, task="vqa")]
            yield Line(f"{test}, {title}", len(rows), 100 * float(np.mean(right)))


@torch.no_grad()
def rival_answers(data: Data, rows: Sequence[Row]) -> Iterator[str]:
    kind = torch.bfloat16 if has_fast_bfloat16("cpu") else torch.float32
    processor = AutoProcessor.from_pretrained(RIVAL, do_image_splitting=False, padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(RIVAL, dtype=kind)
    paths = {path.name: path for path in data.photos("coco", rows)}
    for image, own in groupby(rows, itemgetter("image")):
        parts = ([{"type": "image"}, {"type": "text", "text": PROMPT.format(row["question"])}] for row in own)
        texts = [
            processor.apply_chat_template([{"role": "user", "content": part}], add_generation_prompt=True)
            for part in parts
        ]
        photo = Image.open(paths[image]).convert("RGB")
        inputs = processor(text=texts, images=[[photo]] * len(texts), padding=True, return_tensors="pt")
        pixels, mask = (inputs[name][:1] for name in ("pixel_values", "pixel_attention_mask"))
        (states,) = model.model.get_image_features(pixels.to(kind), mask, return_dict=True).pooler_output  # only once
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        embedded[inputs["input_ids"] == model.config.image_token_id] = states.flatten(0, -2).repeat(len(texts), 1)
        tokens = model.generate(inputs_embeds=embedded, attention_mask=inputs["attention_mask"], max_new_tokens=4)
        yield from processor.batch_decode(tokens, skip_special_tokens=True)
