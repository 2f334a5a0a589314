"""Fine-tune on statements about two photos.

python run_nlvr2.py MODEL TABLE STORE --output_dir DIR [TrainingArguments…]
"""

import sys

from transformers import HfArgumentParser

import modeling_uniter as uniter

start, table, store, *flags = sys.argv[1:]
parser = HfArgumentParser(uniter.UniterTrainingArguments)
parser.set_defaults(batch_size=16, learning_rate=1e-4, max_steps=1000, warmup_steps=0.1)
(args,) = parser.parse_args_into_dataclasses(flags)

train, validation = uniter.load_examples("nlvr2", table, store).split_by_photo(0.05)
model, processor = uniter.start_model(train, start, reasoning_head="pair-biattn")
collator = uniter.ReasoningCollator(processor, model.config)

trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
