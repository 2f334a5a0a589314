"""Fine-tune on VCR's answers and rationales. Pass `extra_regions` to `load_examples` to append detected boxes.

python run_vcr.py MODEL TABLE STORE --output_dir DIR [TrainingArguments…]
"""

import sys

from transformers import HfArgumentParser

import modeling_uniter as uniter

start, table, store, *flags = sys.argv[1:]
parser = HfArgumentParser(uniter.UniterTrainingArguments)
parser.set_defaults(batch_size=4, learning_rate=1e-4, max_steps=600, warmup_steps=0.1)
(args,) = parser.parse_args_into_dataclasses(flags)

train, validation = uniter.load_examples("vcr", table, store).split_by_photo(0.05)
model, processor = uniter.start_model(train, start)
collator = uniter.VcrCollator(processor, model.config)

trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
