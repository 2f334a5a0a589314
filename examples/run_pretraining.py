"""Pre-train on captions with Transformers' own Trainer. MODEL is a BERT-style text model or a UNITER checkpoint.

python run_pretraining.py MODEL TABLE STORE --output_dir DIR [TrainingArguments…]
"""

import sys

from transformers import HfArgumentParser, Trainer, TrainingArguments

import modeling_uniter as uniter

start, table, store, *flags = sys.argv[1:]
parser = HfArgumentParser(TrainingArguments)
parser.set_defaults(per_device_train_batch_size=32, learning_rate=2e-4, max_steps=2000, warmup_steps=0.05)
(args,) = parser.parse_args_into_dataclasses(flags)

train, validation = uniter.load_examples("pretrain", table, store).split_by_photo(0.05)
model, processor = uniter.start_model(train, start, anchored_start=True)
collator = uniter.PreTrainingCollator(processor, model.config, objectives={"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1})

trainer = Trainer(model, args, collator, train, validation, processor)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
