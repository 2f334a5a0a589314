"""Train a LoRA adapter on your own CSV file, whose columns are image, label and, if you like, text.

    python run_lora_on_csv.py MODEL TABLE.csv PHOTOS --output_dir DIR [TrainingArguments…]

MODEL is a pre-trained UNITER checkpoint. Afterwards: uniter predict DIR --image PHOTO --text TEXT
"""

import sys

from transformers import AutoProcessor, HfArgumentParser

import modeling_uniter as uniter

start, table, photos, *flags = sys.argv[1:]
parser = HfArgumentParser(uniter.UniterTrainingArguments)
parser.set_defaults(batch_size=32, learning_rate=1e-3, max_steps=600, warmup_steps=0.1)
(args,) = parser.parse_args_into_dataclasses(flags)

extractor = AutoProcessor.from_pretrained(start).get_extractor()
store = f"{args.output_dir}/regions"
examples = uniter.load_examples("classification", table, store, images=photos, extractor=extractor)
train, validation = examples.split_by_photo(0.1)

model, processor = uniter.start_model(train, start, validation=validation)  # so that rare labels are known too
trainer = uniter.UniterTrainer(uniter.add_lora(model, rank=8), args, None, train, validation, processor)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
