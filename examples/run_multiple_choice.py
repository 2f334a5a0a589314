"""Fine-tune on questions with any number of choices.

python run_multiple_choice.py MODEL TABLE STORE --output_dir DIR [TrainingArguments…]
"""

import sys

from transformers import HfArgumentParser

import modeling_uniter as uniter

start, table, store, *flags = sys.argv[1:]
parser = HfArgumentParser(uniter.UniterTrainingArguments)
parser.set_defaults(batch_size=8, learning_rate=5e-5, max_steps=200, warmup_steps=0.1)
(args,) = parser.parse_args_into_dataclasses(flags)

train, validation = uniter.load_examples("multiple-choice", table, store).split_by_photo(0.05)
model, processor = uniter.start_model(train, start)
collator = uniter.MultipleChoiceCollator(processor, model.config)

trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
