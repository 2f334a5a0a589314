"""Train a classifier of photos, with or without texts, in full or as a LoRA adapter.

python examples/run_classification.py --dataset labels.csv --images photos/ --output_dir classifier

Afterwards: uniter predict classifier --image PHOTO
"""

from dataclasses import dataclass, field

from transformers import HfArgumentParser, set_seed

import modeling_uniter as uniter


@dataclass
class Arguments:
    dataset: str = field(metadata={"help": "A file, folder or Hub dataset with `image`, `label` and perhaps `text`."})
    label_column: str = field(default="label", metadata={"help": "It may hold names, lists of them, or numbers."})
    lora_rank: int | None = field(default=None, metadata={"help": "Train an adapter, best with --learning_rate 1e-3."})
    model_name_or_path: str = field(default="starter", metadata={"help": "A UNITER checkpoint, or a model like BERT."})
    images: str | None = field(default=None, metadata={"help": "Photos, unless the data holds them or their paths."})
    extractor: str | None = field(default=None, metadata={"help": "The checkpoint's own, unless you name one."})
    regions: str | None = field(default=None, metadata={"help": "In place of photos, a store of `uniter extract`."})
    validation_fraction: float = field(default=0.1, metadata={"help": "The share of the photos to validate on."})


def main():
    parser = HfArgumentParser((Arguments, uniter.UniterTrainingArguments), description=__doc__)
    parser.set_defaults(output_dir="classifier", batch_size=32, learning_rate=5e-5, warmup_steps=0.1)
    own, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    columns = {"label": own.label_column}
    store, extractor = own.regions or f"{args.output_dir}/regions", own.extractor
    if not own.regions and not extractor:
        extractor = uniter.load_model(own.model_name_or_path)[1].get_extractor()
    examples = uniter.load_examples(
        "classification", own.dataset, store, images=own.images, extractor=extractor, columns=columns
    )
    train, validation = examples.split_by_photo(own.validation_fraction)
    # It fits a probe to the training rows. Of the others it takes only the labels' names, so that rare ones are known.
    model, processor = uniter.start_model(train, own.model_name_or_path, validation=validation)
    if own.lora_rank:
        model = uniter.add_lora(model, own.lora_rank)

    trainer = uniter.UniterTrainer(model, args, None, train, validation, processor)
    trainer.train(args.resume_from_checkpoint)
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
