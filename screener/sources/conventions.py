"""What the names in a folder say: which checkpoints it holds, and which files make up each."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from screener.sources.files import File, Folder
from screener.sources.steps import is_inside_run, is_numbered_save, is_save
from screener.sources.trainers import (
    JOINT_FILES,
    SECOND_FORM,
    SIDE_FOLDERS,
    TRAINING_STATE,
    may_hold_weights,
    save_of,
    why_ignored,
)

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|pth\.(lora|adapter(_v2)?)|ckpt|gguf|distcp|index\.json)"
    r"|(__\d+)?\.metadata"
)
_WHOLE_FOLDER = re.compile(
    r"""
      (pytorch_|adapter_)?model(_\d|_fsdp.*|_rank\d+|\.(fp|bf)\d\d)?\.(safetensors|bin)
    | adapter_model\.pt
    | .*-\d+-of-\d+\.(safetensors|bin) | .*\.(safetensors|bin)\.index\.json
    | consolidated(\.\d+)?\.(pth|safetensors)
    | .*_model_states\.pt |
    """
    + JOINT_FILES,
    re.X,
)
_TRAINING_STATE = re.compile(
    r"""
      (optim|sched|lr_sched|rng_state|scaler|training_args|recipe_state|sampler|dl_state)
      s?(?![a-z]).*(?<!gguf)
    | (train|val|valid|test|eval|data|dataset|dataloader|cache|cached|tokens)([-_.].*)?\.(bin|pth?)
    | .*(optimizer|scheduler).*(?<!gguf) | mmproj.* | .*imatrix.* | ggml-vocab-.* | openvino_.*
    """,
    re.X,
)
# A trainer writes a save under its own name with "tmp" added, and then renames it: Trainer's
# tmp-checkpoint-5, and OLMo's step5-tmp and step5-unsharded-tmp. Orbax has a suffix of its own.
_TEMPORARY = re.compile(r"tmp[-_](.+)|(.+?)(?:-unsharded)?[-_.]tmp")
_ORBAX_TEMPORARY = ".orbax-checkpoint-tmp"
_SHARD = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
_RANK = re.compile(r"model_world_size_(\d{1,6})_rank_\d+\.pt")
_PARTS = re.compile(r"sharded|pytorch_model_fsdp(_\d+)?|pytorch_model_\d+|mp_rank_[\d_]+")
_DEEPSPEED_TAG = re.compile(r"global_step\d+|checkpoint")
_NEVER_SEARCHED = frozenset({"__pycache__", "node_modules", "site-packages", "wandb"})
# Beside a model, these hold a copy of it in another format or one of its auxiliary modules.
_ACCESSORY = re.compile(r"original|consolidated|onnx|openvino|coreml|metal|\d+_[A-Z]\w+")
_ALONE = (".gguf", ".ckpt", ".pt", ".pth", ".safetensors", ".lora", ".adapter", ".adapter_v2")
_POINTER_BYTES = 100

CONFIGS = re.compile(r"(adapter_)?config\.json|params\.json")
TOKENIZERS = re.compile(
    r"tokenizer\.(json|model(\.v\w+)?)|(spiece|spm|tiktoken|sentencepiece(\.bpe)?)\.model"
    r"|vocab\.(json|txt)|tekken\.json|.*\.tiktoken"
)
SIDE_FILES = re.compile(
    r"(generation|tokenizer|quantize|(hf_)?quant)_config\.json|(added_tokens|special_tokens_map)\.json"
    r"|merges\.txt|chat_template\.(jinja|json)|((video_)?pre)?processor_config\.json"
    r"|(run_config|model_config|hyperparameters)\.yaml|(fsdp_config|lora_train_meta)\.json"
)
_BESIDE_WEIGHTS = re.compile(rf"{CONFIGS.pattern}|\.metadata|fsdp_config\.json")
_LAST_WRITTEN = re.compile(r"trainer_state\.json|random_states_\d+\.pkl|\.metadata|latest")


def checkpoints_in(folder: Folder) -> list[str | None]:
    """The files that are checkpoints by themselves. None stands for the folder as a whole."""
    if (save := save_of(folder, None)) and save.layout.export:
        return [None]
    names = [name for name in sorted(folder.files) if _holds_weights(name)]
    if _is_whole(folder, names):
        return [None, *(name for name in names if _stands_alone(name, (".gguf", ".ckpt")))]
    alone: list[str | None] = [name for name in names if _stands_alone(name, _ALONE)]
    # A save whose weights never arrived counts too, so that it is reported.
    return alone or ([None] if (save or is_save(folder.leaf)) and _lacks_weights(folder) else [])


def subfolders_of(folder: Folder, is_checkpoint: bool) -> dict[str, str | None]:
    """Map each subfolder to why it is skipped: None if it is not, or "" for a checkpoint's part."""
    save = save_of(folder, None) if is_checkpoint else None
    is_closed = is_checkpoint and (_is_one_save(folder) or bool(save))

    def why_not(name: str) -> str | None:
        path = folder.path / name
        if why := why_ignored(path, beside_weights=is_checkpoint) or _why_not_final(name):
            return why
        if name in _NEVER_SEARCHED:
            return "never searched"
        if not is_checkpoint or may_hold_weights(path):
            return None
        if _PARTS.fullmatch(name) or (is_part(name) and (is_closed or _has_trainer_state(folder))):
            return ""
        if _ACCESSORY.fullmatch(name):
            return SECOND_FORM
        if is_closed:
            return "" if name in SIDE_FOLDERS else "inside a checkpoint"
        return None

    return {name: why_not(name) for name in sorted(folder.folders)}


def unused_files(folder: Folder, held: list[str | None]) -> dict[str, str]:
    """Map each file that looks like weights, but is part of no checkpoint, to the reason."""
    used = {name for file in held for name in weights_of(folder, file)}
    return {
        name: _why_not_weights(name) or "part of no checkpoint"
        for name in sorted(folder.files.keys() - used)
        if _WEIGHTS.fullmatch(name)
    }


def side_folders(folder: Folder) -> Iterator[Folder]:
    """Where a checkpoint's config and tokenizer may be, the nearest first."""
    for holder in folder.with_parents():
        yield holder
        if holder is folder or is_inside_run(holder.path):
            yield from own_sides(holder)


def own_sides(folder: Folder) -> list[Folder]:
    return [folder.folders[name] for name in SIDE_FOLDERS if name in folder.folders]


def weights_of(folder: Folder, file: str | None) -> dict[str, File]:
    """A checkpoint's weights files and their index, by path within the folder."""
    if file is not None:
        return {name: folder.files[name] for name in _splits(file) if name in folder.files}
    held = {name: found for name, found in folder.files.items() if _holds_weights(name)}
    if any(_WHOLE_FOLDER.fullmatch(name) for name in held):
        return {name: held[name] for name in held if not name.endswith((".gguf", ".ckpt"))}
    return held | {
        f"{part}/{name}": found
        for part, inner in folder.folders.items()
        if is_part(part)
        for name, found in inner.files.items()
        if _WEIGHTS.fullmatch(name)
    }


def is_part(folder_name: str) -> bool:
    """Whether a checkpoint's subfolder may hold its weights, as FSDP's and DeepSpeed's do."""
    return bool(_PARTS.fullmatch(folder_name) or _DEEPSPEED_TAG.fullmatch(folder_name))


def last_written(folder: Folder) -> list[File]:
    """The files that this folder's writer leaves once everything else is on disk."""
    if (save := save_of(folder, None)) and (name := save.layout.marker or save.layout.pointer):
        holders = islice(folder.with_parents(), save.depth + 1 + bool(save.layout.pointer))
        return [holder.files[name] for holder in holders if name in holder.files]
    # Under Trainer, the markers of DeepSpeed and FSDP come earlier than its own.
    under_trainer = "training_args.bin" in folder.files
    return [
        file
        for name, file in folder.files.items()
        if _LAST_WRITTEN.fullmatch(name) and (name == "trainer_state.json" or not under_trainer)
    ]


def awaits_marker(folder: Folder) -> bool:
    """Whether this save's trainer marks each finished save, and has not yet marked this one."""
    if not ((save := save_of(folder, None)) and save.layout.awaited):
        return False
    markers = last_written(folder)
    if save.layout.pointer is None:
        return not markers
    named = (each.read(0, min(each.size, _POINTER_BYTES)).strip() for each in markers)
    return not any(step.isdigit() and int(step) >= (save.step or 0) for step in named)


def has_every_shard(names: list[str]) -> bool:
    """Whether each series of N shards or ranks has its N files, and an index has a series."""
    if ranks := list(filter(None, map(_RANK.fullmatch, names))):
        return len(ranks) >= int(ranks[0][1])
    shards = filter(None, map(_SHARD.fullmatch, names))
    series = Counter((shard[1], int(shard[3]), shard[4]) for shard in shards)
    if not series:
        return not all(name.endswith(".index.json") for name in names)
    indexed = any(name.endswith((".index.json", ".gguf")) for name in names)
    return indexed and all(count >= total for (_, total, _), count in series.items())


def _holds_weights(name: str) -> bool:
    return name == ".metadata" or bool(_WEIGHTS.fullmatch(name) and not _why_not_weights(name))


def _why_not_weights(name: str) -> str | None:
    if _TRAINING_STATE.fullmatch(name) and not name.endswith("_optim_states.pt"):
        return TRAINING_STATE
    return _why_not_final(name.rpartition(".")[0] or name, is_file=True) or why_ignored(name)


def _why_not_final(name: str, *, is_file: bool = False) -> str | None:
    """A run may be called anything, so a name is temporary only if the rest of it is a save's."""
    if name.startswith("."):
        return "hidden"
    rest = found[1] or found[2] if (found := _TEMPORARY.fullmatch(name)) else ""
    names_save = is_numbered_save(rest) or (is_file and (is_save(rest) or rest == "model"))
    return "a save's temporary name" if names_save or _ORBAX_TEMPORARY in name else None


def _lacks_weights(folder: Folder) -> bool:
    """Whether it has a config but no subfolder that could hold the weights."""
    return any(map(_BESIDE_WEIGHTS.fullmatch, folder.files)) and all(
        name in SIDE_FOLDERS and not checkpoints_in(inner) for name, inner in folder.folders.items()
    )


def _is_one_save(folder: Folder) -> bool:
    return is_save(folder.leaf) or folder.leaf.endswith(".ckpt")


def _has_trainer_state(folder: Folder) -> bool:
    return "trainer_state.json" in folder.files


def _is_whole(folder: Folder, weights: list[str]) -> bool:
    if any(_WHOLE_FOLDER.fullmatch(name) for name in weights):
        return True
    if any(_PARTS.fullmatch(name) for name in folder.folders):
        return True
    # Elsewhere, DeepSpeed's tagged folders are the run's checkpoints.
    owns_tags = _is_one_save(folder) or _has_trainer_state(folder)
    return owns_tags and sum(bool(_DEEPSPEED_TAG.fullmatch(name)) for name in folder.folders) == 1


def _stands_alone(name: str, suffixes: tuple[str, ...]) -> bool:
    shard = _SHARD.fullmatch(name)
    later_split = shard is not None and int(shard[2]) > 1
    return name.endswith(suffixes) and not later_split and not name.endswith("_optim_states.pt")


def _splits(file: str) -> list[str]:
    shard = _SHARD.fullmatch(file)
    if shard is None:
        return [file]
    width, total = len(shard[2]), int(shard[3])
    return [f"{shard[1]}-{n:0{width}}-of-{shard[3]}{shard[4]}" for n in range(total + 1)]
