"""The model that every lesson starts from: MiniLM's first layers, and a binding that knows the classes' many names."""

import torch
from torch.nn import functional

from modeling_uniter import UniterModel, UniterProcessor
from modeling_uniter.fitting.aligned_fit import name_vectors
from modeling_uniter.fitting.minimising import minimise
from modeling_uniter.model.binding import Binding
from modeling_uniter.sentences.phrases import Phrases
from modeling_uniter.sentences.statements import Statements

from .corpus import Corpus
from .lesson import MOST_TOKENS
from .lexicon import WORDS

TEXTS = 48
LOOK_GAIN, PLACE_GAIN, EVIDENCE_STD = 0.15, 0.3, 0.015


@torch.no_grad()
def start_regions(encoder: UniterModel, corpus: Corpus) -> None:
    """Regions enter at the scale of words, and mostly by the binding's evidence."""
    image, regions = encoder.img_embeddings, list(corpus.regions.values())[:500]
    for layer, norm, gain, values in (
        (image.img_linear, image.img_layer_norm, LOOK_GAIN, [one.features.float() for one in regions]),
        (image.pos_linear, image.pos_layer_norm, PLACE_GAIN, [one.positions for one in regions]),
    ):
        layer.bias.copy_(-layer.weight @ torch.cat(values).mean(0))
        norm.weight.fill_(gain)
    encoder.embeddings.token_type_embeddings.weight[1].normal_(std=0.3)
    image.LayerNorm.weight.fill_(0.3)
    binding = Binding.on(encoder)
    for layers in (binding.word_input, binding.region_input):
        layers.hidden.weight.normal_(std=0.1)
        layers.gate.weight.normal_(std=0.05)
        layers.output.weight.normal_(std=EVIDENCE_STD)
    binding.class_input.weight.copy_(0.2 * torch.eye(encoder.config.hidden_size))


def learn_names(encoder: UniterModel, processor: UniterProcessor, corpus: Corpus, steps: int) -> None:
    binding, table, rng = Binding.on(encoder), encoder.get_input_embeddings().requires_grad_(False), corpus.rng
    written = [text for texts in corpus.sample.captions.values() for text in texts]
    written += [question.text for question in corpus.sample.questions]
    is_known = torch.tensor([name is not None for name in corpus.names[1:]])
    nouns, layouts = sorted(corpus.lexicon.nouns), list(corpus.detected.values())

    def text() -> str:
        if corpus.chance(0.5):
            return rng.choice(written) if corpus.chance(0.6) else with_another_noun(rng.choice(written))
        if corpus.chance(0.25):
            return " ".join(map(rng.choice, (WORDS["qualities"], nouns + WORDS["garments"], ["", *WORDS["features"]])))
        layout = rng.choice(layouts)
        speaker = rng.choice([Statements, Phrases])(layout.renamed(layout.other_names(rng)), corpus.wording)
        return (speaker.attempt(rng.choice(["place", "place", "number", "colour", "absence"])) or [text()])[0]

    def with_another_noun(text: str) -> str:
        mention = next(corpus.lexicon.mentions(text), None)
        return text[: mention.start] + rng.choice(nouns) + text[mention.end :] if mention else text

    def classes() -> torch.Tensor:
        return name_vectors(encoder, processor, corpus.names[1:])

    def loss() -> torch.Tensor:
        texts = [text() for _ in range(TEXTS)]
        words = processor.tokenizer(
            texts,
            padding=True,
            truncation=True,
            max_length=MOST_TOKENS,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        real, (starts, ends) = words["attention_mask"].bool(), words["offset_mapping"].unbind(2)
        truth = torch.zeros(*real.shape, len(is_known))
        for row, one in enumerate(texts):
            for mention in corpus.lexicon.mentions(one):
                inside = (starts[row] >= mention.start) & (ends[row] <= mention.end) & (ends[row] > 0)
                for name in mention.classes:
                    truth[row, inside, corpus.names.index(name) - 1] = 1
        logits = binding.naming_logits(binding.meanings(table(words["input_ids"]), real)[real], classes())
        losses = functional.binary_cross_entropy_with_logits(
            logits, truth[real], pos_weight=torch.tensor(3.0), reduction="none"
        )
        return losses[:, is_known].sum(1).mean()

    minimise(loss, [(list(binding.context.parameters()), 3e-3)], steps, weight_decay=0.05, warmup=steps // 20)
    with torch.no_grad():
        binding.classes.copy_(classes())
