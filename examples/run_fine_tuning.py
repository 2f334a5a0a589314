"""Fine-tune for any task, on a store that `uniter extract` made. UniterTrainer reports the task's own metrics.

python examples/run_fine_tuning.py TASK starter TABLE STORE --output_dir DIR [TrainingArguments…]
"""

from transformers import HfArgumentParser, set_seed

import modeling_uniter as uniter

parser = HfArgumentParser(uniter.UniterTrainingArguments, description=__doc__)
for name in ("task", "model", "table", "store"):
    parser.add_argument(name)
parser.set_defaults(batch_size=16, learning_rate=5e-5, head_lr_multiplier=3, warmup_steps=0.1)
args, given = parser.parse_args_into_dataclasses()
set_seed(args.seed)

train, validation = uniter.load_examples(given.task, given.table, given.store).split_by_photo(0.1)
model, processor = uniter.start_model(train, given.model, validation=validation)
trainer = uniter.UniterTrainer(model, args, None, train, validation, processor)
trainer.train(args.resume_from_checkpoint)
print(trainer.evaluate())
trainer.save_model()  # after evaluating, so that its card has the results
