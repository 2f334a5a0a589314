"""An original checkpoint, with the processor that using it needs."""

from transformers import AddedToken, AutoTokenizer

from ..model.uniter_model import UniterPreTrainedModel
from ..processing.model_names import TOKENIZER, model_folder
from ..processing.processing_uniter import UniterProcessor
from ..processing.vocabulary import CASED_WORDS, require_own_tokenizer
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike
from ..tasks.registry import get_task
from .checkpoint_files import read_checkpoint_files
from .checkpoints import Answers, Config, KeyReport, build_original
from .region_records import UNITER_FEATURES

CASED_TOKENIZER = "google-bert/bert-base-cased"
UNCASED_WORDS = 30_522


def open_original(
    checkpoint: PathLike, config: Config = None, answers: Answers = None, tokenizer: PathLike = CASED_TOKENIZER
) -> tuple[UniterPreTrainedModel, UniterProcessor, KeyReport]:
    files = read_checkpoint_files(checkpoint)
    if "processor" in files.descriptions and "model.safetensors" in files.name:
        raise UserError(f"{files.name} is part of a checkpoint of ours. Name its folder, which must have config.json.")
    model, report = build_original(files, config, answers)
    with refusals_as_mistakes(f"The tokenizer {tokenizer}"):
        words = AutoTokenizer.from_pretrained(model_folder(str(tokenizer), needs=TOKENIZER), trust_remote_code=False)
    if (model.config.vocab_size, words.vocab_size) == (UNCASED_WORDS, CASED_WORDS):
        raise UserError(f"{files.name} is uncased. Convert it with --tokenizer google-bert/bert-base-uncased.")
    require_own_tokenizer(words, files.name, model.config.vocab_size)
    words.model_max_length, model.config.mask_token_id = model.config.max_position_embeddings, words.mask_token_id
    if model.task is not None:
        words.add_tokens([AddedToken(token, single_word=True) for token in get_task(model.task).added_tokens])
    return model, UniterProcessor(words, UNITER_FEATURES), report
