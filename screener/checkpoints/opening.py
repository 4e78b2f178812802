"""Opens a checkpoint: its headers, config, vocabulary and provenance, but no tensor's values."""

from collections.abc import Callable
from functools import cache

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.documents import places, read_object
from screener.checkpoints.layouts import open_weights
from screener.checkpoints.matrices import find_embeddings
from screener.checkpoints.provenance import read_progress
from screener.checkpoints.tokenizers.loading import has_tokenizer, load_vocabulary
from screener.core.errors import CorruptError, UnreadableError
from screener.sources.files import Folder
from screener.sources.trainers import refuse_unreadable

_CONFIG = "config.json"


def open_checkpoint(
    folder: Folder,
    file: str | None = None,
    *,
    base: Callable[[], Folder | None] = lambda: None,
    input_tensor: str | None = None,
    output_tensor: str | None = None,
) -> Checkpoint:
    """``base`` opens the base model, and is called only if something has to be borrowed from it."""
    refuse_unreadable(folder, file)
    base = cache(base)
    weights = open_weights(folder, file, base)
    holders = () if weights.config_prevails else places(folder, base)
    config_folder = next((f for f in holders if _CONFIG in f.files), None)
    config = read_object(config_folder, _CONFIG) if config_folder else weights.config
    tokenizer_folder = next(filter(has_tokenizer, places(folder, base)), None)

    vocabulary, no_vocabulary, damage = weights.vocabulary, "", ""
    if vocabulary is None and tokenizer_folder is None:
        no_vocabulary = "no tokenizer in the folder, its parents or a base; save one or pass --base"
    elif vocabulary is None and tokenizer_folder is not None:
        try:
            vocabulary = load_vocabulary(tokenizer_folder, folder, config)
        except UnreadableError as error:
            no_vocabulary = f"the tokenizer is unreadable: {error}"
            damage = str(error) if isinstance(error, CorruptError) else ""

    progress = read_progress(folder)
    return Checkpoint(
        folder=folder,
        weights=weights,
        embeddings=find_embeddings(weights, config, input_tensor, output_tensor),
        config=config,
        config_folder=config_folder,
        vocabulary=vocabulary,
        tokenizer_folder=tokenizer_folder,
        no_vocabulary=no_vocabulary,
        step=progress.step if weights.step is None else weights.step,
        tokenizer_damage=damage,
    )
