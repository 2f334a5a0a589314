"""Pre-train on captions with the paper's objectives: masked words, masked regions, matching and alignment.

python examples/run_pretraining.py --dataset captions.csv --images photos/ --output_dir pretrained
"""

from dataclasses import dataclass, field

from transformers import HfArgumentParser, set_seed

import modeling_uniter as uniter


@dataclass
class Arguments:
    dataset: str = field(metadata={"help": "A file, folder or Hub dataset with the columns `image` and `text`."})
    text_column: str = field(default="text", metadata={"help": "The column of captions, if it has another name."})
    objectives: str = field(
        default="itm=2,mlm=2,mrfr=1,mrc_kl=1", metadata={"help": "Each update takes one, by these ratios."}
    )
    model_name_or_path: str = field(default="starter", metadata={"help": "A UNITER checkpoint, or a model like BERT."})
    images: str | None = field(default=None, metadata={"help": "Photos, unless the data holds them or their paths."})
    extractor: str | None = field(default=None, metadata={"help": "The checkpoint's own, unless you name one."})
    regions: str | None = field(default=None, metadata={"help": "In place of photos, a store of `uniter extract`."})
    validation_fraction: float = field(default=0.1, metadata={"help": "The share of the photos to validate on."})


def main():
    parser = HfArgumentParser((Arguments, uniter.UniterTrainingArguments), description=__doc__)
    parser.set_defaults(output_dir="pretrained", batch_size=32, learning_rate=1e-4, warmup_steps=0.1)
    own, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    columns = {"text": own.text_column}
    store, extractor = own.regions or f"{args.output_dir}/regions", own.extractor
    if not own.regions and not extractor:
        extractor = uniter.load_model(own.model_name_or_path)[1].get_extractor()
    examples = uniter.load_examples(
        "pretrain", own.dataset, store, images=own.images, extractor=extractor, columns=columns
    )
    train, validation = examples.split_by_photo(own.validation_fraction)
    model, processor = uniter.start_model(train, own.model_name_or_path)
    collator = uniter.PreTrainingCollator(processor, model.config, objectives=own.objectives)

    trainer = uniter.UniterTrainer(model, args, collator, train, validation, processor)
    trainer.train(args.resume_from_checkpoint)
    trainer.log_metrics("eval", trainer.evaluate())  # a loss for each objective
    trainer.save_model()  # after evaluating, so that its card has the results


if __name__ == "__main__":
    main()
