"""What the three lessons share: batches of rows, and the loop that learns from them."""

import tempfile
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from modeling_uniter import UniterPreTrainedModel, UniterProcessor
from modeling_uniter.processing.precision import has_fast_bfloat16
from modeling_uniter.processing.regions import pad_regions

from .corpus import Corpus, Row

Inputs = dict[str, torch.Tensor]

MOST_TOKENS = 40
FROZEN = ("word_embeddings", "binding.context", "binding.classes")  # words that no lesson has keep their meaning
NEW_WEIGHTS_RATE = 3  # times the encoder's learning rate


class Lesson(nn.Module, IterableDataset):
    """A model with its endless batches and their loss."""

    learning_rate = 3e-4
    look_dropout = 0.7  # the share of regions that enter without their looks, which would identify the photo

    def __init__(self, model: UniterPreTrainedModel, processor: UniterProcessor, corpus: Corpus) -> None:
        super().__init__()
        self.model, self.tokenizer, self.corpus, self.rng = model, processor.tokenizer, corpus, corpus.rng

    def prepare(self) -> None:
        """Set the weights that are not learnt by gradient."""

    def finish(self) -> None:
        """The same, after training."""

    def batch(self) -> Inputs:
        raise NotImplementedError

    def loss(self, inputs: Inputs, targets: Inputs) -> torch.Tensor:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Inputs]:
        while True:
            yield self.batch()

    def forward(self, **batch: torch.Tensor) -> Inputs:
        targets = {name: batch.pop(name) for name in list(batch) if name.startswith("target_")}
        return {"loss": self.loss(batch, targets)}

    def inputs(self, rows: Sequence[Row]) -> Inputs:
        texts, vectors, regions = zip(*rows, strict=True)
        words = self.tokenizer(list(texts), padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
        return {**words, "text_features": torch.stack(vectors)} | pad_regions(regions, classes=True)

    def learn(self, steps: int, seed: int) -> None:
        groups: dict[float, list[nn.Parameter]] = {1: [], NEW_WEIGHTS_RATE: []}
        for name, weight in self.model.named_parameters():
            if any(part in name for part in FROZEN):
                weight.requires_grad_(False)
            elif weight.requires_grad:
                groups[1 if name.startswith(("uniter.encoder", "uniter.embeddings")) else NEW_WEIGHTS_RATE].append(
                    weight
                )
        rates = [{"params": weights, "lr": factor * self.learning_rate} for factor, weights in groups.items()]
        optimizer = torch.optim.AdamW(rates, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        hook = self.model.uniter.img_embeddings.img_layer_norm.register_forward_hook(self._drop_looks)
        self.model.config.idle_gradients = False
        with tempfile.TemporaryDirectory() as scratch:
            arguments = TrainingArguments(
                scratch,
                max_steps=steps,
                warmup_steps=max(steps // 25, 1),
                per_device_train_batch_size=1,
                bf16=has_fast_bfloat16("cpu"),
                use_cpu=True,
                logging_steps=max(steps // 20, 1),
                save_strategy="no",
                disable_tqdm=True,
                remove_unused_columns=False,
                accelerator_config={"dispatch_batches": False},
                seed=seed,
            )
            trainer = Trainer(self, arguments, lambda batches: batches[0], self, optimizers=(optimizer, None))
            trainer.model_accepts_loss_kwargs = False
            trainer.train()
        hook.remove()

    def _drop_looks(self, module: nn.Module, _: object, looks: torch.Tensor) -> torch.Tensor:
        if not module.training:
            return looks
        return looks * (torch.rand(len(looks), 1) > self.look_dropout) / (1 - self.look_dropout)
