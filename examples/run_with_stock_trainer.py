"""A dataset with the columns `image`, `label` and, if you like, `text` to a LoRA classifier, by the stock Trainer.

python examples/run_with_stock_trainer.py starter DATASET OUTPUT_DIR [TrainingArguments…]
"""

from datasets import ClassLabel, load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoProcessor, HfArgumentParser, Trainer, TrainingArguments
from transformers.trainer_utils import set_seed

from modeling_uniter import UniterDataCollator, starter

parser = HfArgumentParser(TrainingArguments, description=__doc__)
parser.add_argument("checkpoint", help="a UNITER checkpoint, or `starter`")
parser.add_argument("dataset", help="its name on the Hub, or its folder")
parser.add_argument("output_dir")
parser.set_defaults(learning_rate=3e-3, num_train_epochs=12, save_strategy="no")
args, given = parser.parse_args_into_dataclasses()
checkpoint = starter("pretrain") if given.checkpoint == "starter" else given.checkpoint

dataset = load_dataset(given.dataset, split="train")
if not isinstance(dataset.features["label"], ClassLabel):
    dataset = dataset.class_encode_column("label")
names = dict(enumerate(dataset.features["label"].names))
processor, raw = AutoProcessor.from_pretrained(checkpoint), [name for name in dataset.features if name != "label"]
encoded = dataset.map(lambda row: processor(images=row["image"], text=row.get("text") or ""), remove_columns=raw)
train, validation = encoded.train_test_split(0.2, seed=0).values()  # if a photo has several rows, split by photo

set_seed(args.seed)
model = AutoModelForSequenceClassification.from_pretrained(checkpoint, id2label=names)
model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))


def accuracy(result):
    return {"accuracy": 100 * (result.predictions.argmax(1) == result.label_ids).mean()}


trainer = Trainer(model, args, UniterDataCollator(processor), train, validation, processor, compute_metrics=accuracy)
print(trainer.evaluate())  # the starter already knows the labels by their names
trainer.train()
print(trainer.evaluate())
trainer.save_model()
trainer.create_model_card()
model.config.save_pretrained(args.output_dir)  # PEFT leaves out the labels' names
