"""Fine-tune for image-text retrieval, and compare its recall with that of its start. `uniter index` takes the result.

python examples/run_retrieval.py --dataset captions.csv --images photos/ --output_dir retrieval
"""

from dataclasses import dataclass, field

from transformers import HfArgumentParser, set_seed

import modeling_uniter as uniter


@dataclass
class Arguments:
    dataset: str = field(metadata={"help": "A file, folder or Hub dataset with the columns `image` and `text`."})
    num_negatives: int = field(default=1, metadata={"help": "Wrong photos, and wrong captions, for each pair."})
    hard_negative_rate: float = field(default=0.0, metadata={"help": "The share of wrong photos that look alike."})
    model_name_or_path: str = field(default="starter", metadata={"help": "A UNITER checkpoint, or a model like BERT."})
    images: str | None = field(default=None, metadata={"help": "Photos, unless the data holds them or their paths."})
    extractor: str | None = field(default=None, metadata={"help": "The checkpoint's own, unless you name one."})
    regions: str | None = field(default=None, metadata={"help": "In place of photos, a store of `uniter extract`."})
    validation_fraction: float = field(default=0.1, metadata={"help": "The share of the photos to validate on."})


def main():
    parser = HfArgumentParser((Arguments, uniter.UniterTrainingArguments), description=__doc__)
    parser.set_defaults(output_dir="retrieval", batch_size=16, learning_rate=2e-5, warmup_steps=0.1)
    own, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    store, extractor = own.regions or f"{args.output_dir}/regions", own.extractor
    if not own.regions and not extractor:
        extractor = uniter.load_model(own.model_name_or_path)[1].get_extractor()
    examples = uniter.load_examples("retrieval", own.dataset, store, images=own.images, extractor=extractor)
    train, validation = examples.split_by_photo(own.validation_fraction)
    model, processor = uniter.start_model(train, own.model_name_or_path)
    negatives = {"num_negatives": own.num_negatives, "hard_negative_rate": own.hard_negative_rate}
    collator = uniter.RetrievalCollator(processor, model.config, **negatives)

    trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
    trainer.log_metrics("zero_shot", trainer.evaluate(metric_key_prefix="zero_shot"))
    trainer.train(args.resume_from_checkpoint)
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
