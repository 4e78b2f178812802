"""Reads what a run was trained with, so that a sweep's runs can be told apart."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from screener.checkpoints.documents import read_object, read_yaml
from screener.checkpoints.formats.archives import open_archive
from screener.checkpoints.formats.pickles import Stub, attributes
from screener.core.errors import UnreadableError
from screener.sources.files import Folder

Hyperparameter = float | bool | str

_OF_THE_TRAINER = "training_args.bin"
_OF_OTHERS = re.compile(r"(hyperparameters|hparams|run_config|config)\.yaml|(\w*_)?args\.json")
_OF_THE_ADAPTER = {"r": "lora_rank", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
# Other text may be a path or a token, so only these are kept.
_WORDS = re.compile(r"(.*_)?(optim|optimizer|scheduler_type|loss_type|scale_rewards)")
_NOT_OF_TRAINING = re.compile(
    r"^_|^do_|log|sav|eval|hub|tqdm|report|dataloader|workers|num_proc|ddp|port$|timeout|^local_rank"
    r"|unused_columns|_metrics"
)
_MOST_BYTES, _MOST_KEPT, _DEEPEST = 50_000, 100, 3
_LARGEST = 1e18  # NaN and infinity, which JSON cannot hold, fail this test too.


def read_hyperparameters(folder: Folder) -> dict[str, Hyperparameter]:
    """A flag that is off is left out. These are optional, so a damaged file gives none."""
    found: dict[str, Any] = {}
    with suppress(UnreadableError):
        adapter = read_object(folder, "adapter_config.json")
        found |= {name: adapter.get(key) for key, name in _OF_THE_ADAPTER.items()}
    with suppress(UnreadableError):
        found |= _arguments(folder)
    return dict(islice(_flattened(found), _MOST_KEPT))


def _arguments(folder: Folder) -> Mapping[str, Any]:
    for place in filter(None, (folder, None if folder.on_hub else folder.parent)):
        small = sorted(name for name, file in place.files.items() if file.size < _MOST_BYTES)
        if _OF_THE_TRAINER in small:
            return attributes(open_archive(place.files[_OF_THE_TRAINER]).root)
        if name := next(filter(_OF_OTHERS.fullmatch, small), None):
            return (read_object if name.endswith(".json") else read_yaml)(place, name)
    return {}


def _flattened(values: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, Hyperparameter]]:
    for key, value in islice(values.items(), 10 * _MOST_KEPT):
        if not (isinstance(key, str) and key.isidentifier()) or _NOT_OF_TRAINING.search(key):
            continue
        name = f"{above}{key:.40}"
        if isinstance(value, dict) and above.count(".") < _DEEPEST:
            yield from _flattened(value, f"{name}.")
        elif (kept := _plain(key, value)) is not None:
            yield name, kept


def _plain(key: str, value: object) -> Hyperparameter | None:
    if isinstance(value, Stub) and value.args:  # An enum is pickled as a call with its value.
        value = value.args[-1]
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    with suppress(ValueError):  # Our YAML loader leaves a number such as 3e-4 as text.
        if isinstance(value, str):
            value = int(value) if value.strip().isdecimal() else float(value)
    if isinstance(value, str):
        return value.lower() if _WORDS.fullmatch(key) and re.fullmatch(r"\w{1,30}", value) else None
    if isinstance(value, int | float) and value is not False and abs(value) < _LARGEST:
        return value
    return None
