"""Fine-tune for retrieval, on the hardest of the negatives drawn in each direction.

python run_retrieval.py MODEL TABLE STORE --output_dir DIR [TrainingArguments…]
"""

import sys

from transformers import HfArgumentParser

import modeling_uniter as uniter

start, table, store, *flags = sys.argv[1:]
parser = HfArgumentParser(uniter.UniterTrainingArguments)
parser.set_defaults(batch_size=8, learning_rate=5e-5, max_steps=400, warmup_steps=0.1)
(args,) = parser.parse_args_into_dataclasses(flags)

train, validation = uniter.load_examples("retrieval", table, store).split_by_photo(0.02)
model, processor = uniter.start_model(train, start, num_hard_negatives=2)
collator = uniter.RetrievalCollator(processor, model.config, num_negatives=7)

trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
