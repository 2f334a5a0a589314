"""Fine-tune for visual entailment.

python run_entailment.py MODEL TABLE STORE --output_dir DIR [TrainingArguments…]
"""

import sys

from transformers import HfArgumentParser

import modeling_uniter as uniter

start, table, store, *flags = sys.argv[1:]
parser = HfArgumentParser(uniter.UniterTrainingArguments)
parser.set_defaults(batch_size=32, learning_rate=1e-4, max_steps=1000, warmup_steps=0.1)
(args,) = parser.parse_args_into_dataclasses(flags)

train, validation = uniter.load_examples("entailment", table, store).split_by_photo(0.05)
model, processor = uniter.start_model(train, start)
collator = uniter.EntailmentCollator(processor, model.config)

trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
