"""A dataset with the columns `image`, `text` and `label` to a LoRA classifier, with Transformers' own Trainer.

python examples/run_with_stock_trainer.py CHECKPOINT DATASET OUTPUT_DIR
"""

import sys

from datasets import ClassLabel, load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoProcessor, Trainer, TrainingArguments, set_seed

from modeling_uniter import UniterDataCollator

checkpoint, dataset_name, output_dir = sys.argv[1:]
set_seed(0)
dataset = load_dataset(dataset_name, split="train")
if not isinstance(dataset.features["label"], ClassLabel):
    dataset = dataset.class_encode_column("label")
names = dict(enumerate(dataset.features["label"].names))

processor = AutoProcessor.from_pretrained(checkpoint)
encoded = dataset.map(lambda row: processor(images=row["image"], text=row["text"]), remove_columns=["image", "text"])
parts = encoded.train_test_split(0.2, seed=0)  # by rows: if a photo has several, split by photo instead

model = AutoModelForSequenceClassification.from_pretrained(checkpoint, id2label=names)
model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))


def compute_metrics(result):
    return {"accuracy": 100 * (result.predictions.argmax(1) == result.label_ids).mean()}


trainer = Trainer(
    model,
    TrainingArguments(output_dir, learning_rate=3e-3, num_train_epochs=12, save_strategy="no"),
    data_collator=UniterDataCollator(processor),
    train_dataset=parts["train"],
    eval_dataset=parts["test"],
    processing_class=processor,
    compute_metrics=compute_metrics,
)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
