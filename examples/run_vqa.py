"""Fine-tune for visual question answering, and answer a test table in the format of the evaluation server.

python examples/run_vqa.py --dataset questions.csv --images photos/ --output_dir vqa
"""

from dataclasses import dataclass, field

from transformers import HfArgumentParser, set_seed

import modeling_uniter as uniter


@dataclass
class Arguments:
    dataset: str = field(metadata={"help": "A file, folder or Hub dataset with `image`, `text` and `answers`."})
    answers: str | None = field(default=None, metadata={"help": "A file of answers, in place of the most frequent."})
    test_dataset: str | None = field(default=None, metadata={"help": "Questions to answer into answers.json."})
    model_name_or_path: str = field(default="starter", metadata={"help": "A UNITER checkpoint, or a model like BERT."})
    images: str | None = field(default=None, metadata={"help": "Photos, unless the data holds them or their paths."})
    extractor: str | None = field(default=None, metadata={"help": "The checkpoint's own, unless you name one."})
    regions: str | None = field(default=None, metadata={"help": "In place of photos, a store of `uniter extract`."})
    validation_fraction: float = field(default=0.1, metadata={"help": "The share of the photos to validate on."})


def main():
    parser = HfArgumentParser((Arguments, uniter.UniterTrainingArguments), description=__doc__)
    parser.set_defaults(output_dir="vqa", batch_size=32, learning_rate=5e-5, head_lr_multiplier=3, warmup_steps=0.1)
    own, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    store, extractor = own.regions or f"{args.output_dir}/regions", own.extractor
    if not own.regions and not extractor:
        extractor = uniter.load_model(own.model_name_or_path)[1].get_extractor()
    examples = uniter.load_examples("vqa", own.dataset, store, images=own.images, extractor=extractor)
    train, validation = examples.split_by_photo(own.validation_fraction)
    model, processor = uniter.start_model(train, own.model_name_or_path, answers=own.answers)
    collator = uniter.VqaCollator(processor, model.config)

    trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
    trainer.train(args.resume_from_checkpoint)
    trainer.log_metrics("eval", trainer.evaluate())  # the official accuracy
    trainer.save_model()
    if own.test_dataset:
        output = f"{args.output_dir}/answers.json"
        uniter.predict(args.output_dir, own.test_dataset, regions=own.regions, images=own.images, output=output)


if __name__ == "__main__":
    main()
