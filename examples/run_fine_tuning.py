"""Fine-tune for any task with UniterTrainer, which reports the task's own metrics.

python run_fine_tuning.py TASK MODEL TABLE STORE --output_dir DIR [TrainingArguments…]
"""

import sys

from transformers import HfArgumentParser

import modeling_uniter as uniter

task, start, table, store, *flags = sys.argv[1:]
parser = HfArgumentParser(uniter.UniterTrainingArguments)
parser.set_defaults(batch_size=16, learning_rate=1e-4, head_lr_multiplier=10, max_steps=700, warmup_steps=0.1)
(args,) = parser.parse_args_into_dataclasses(flags)

train, validation = uniter.load_examples(task, table, store).split_by_photo(0.05)
model, processor = uniter.start_model(train, start)
collator = uniter.get_collator(task, processor, model.config)

trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
trainer.train()
print(trainer.evaluate())
trainer.save_model()  # after evaluating, so that its card has the results
