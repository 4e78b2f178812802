"""llama.cpp's own converter, quantizer and perplexity. ``.ci/run`` shows how to install them."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("LLAMA_CPP") or Path(sys.prefix) / "llama.cpp")
SOURCE = HOME / "source"
# Importing torch takes longer than converting a tiny model, so one process does them all.
_CONVERT = """
import runpy, sys
script, kind, *paths = sys.argv[1:]
sys.path.insert(0, script.rpartition("/")[0])
for folder, target in zip(paths[::2], paths[1::2]):
    sys.argv = [script, folder, "--outfile", target, "--outtype", kind]
    runpy.run_path(script, run_name="__main__")
"""


def require():
    import pytest

    if not (SOURCE.exists() or os.environ.get("CI")):
        pytest.skip("It needs llama.cpp, which .ci/run installs.")


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    assert not done.returncode, done.stderr[-3000:]
    return done.stdout + done.stderr


def convert(targets, kind="f32"):
    """``targets`` maps each transformers folder to the file to make of it."""
    paths = [path for pair in targets.items() for path in pair]
    _run(sys.executable, "-c", _CONVERT, SOURCE / "convert_hf_to_gguf.py", kind, *paths)


def quantize(source, target, kind):
    _run(HOME / "bin" / "llama-quantize", source, target, kind, 2)
    return target


def their_loss(path, text, length, chunks):
    """In nats a token, over the second half of each of the text's first chunks."""
    sizes = ("-c", length, "-b", length, "--chunks", chunks, "-t", 2)
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
    said = _run(HOME / "bin" / "llama-perplexity", "-m", path, "-f", text, *sizes, *exact)
    return math.log(float(re.search(r"Final estimate: PPL = ([\d.]+)", said)[1]))


def our_loss(path, text, length, chunks):
    """The same, from the probe's tokenizer and forward pass. ``path`` may be a folder."""
    from screener.measure.probe.runtime.batches import forward
    from screener.measure.probe.runtime.loading import open_model
    from screener.measure.probe.runtime.passages import Window, start_tokens
    from tests.support.probing import CPU, checkpoint_at

    checkpoint = checkpoint_at(path) if path.is_dir() else checkpoint_at(path.parent, path.name)
    with open_model(checkpoint, CPU, exact=True) as model:
        start = start_tokens(model.tokenizer)
        ids = model.tokenizer(text.read_text(), split_special_tokens=True)["input_ids"]
        rows = [start + ids[n * length :][len(start) : length] for n in range(chunks)]
        outcomes = forward(model, [Window(tuple(row), 0, length // 2 + 1) for row in rows])
    return sum(outcome.by_token["nats"].mean() for outcome in outcomes) / chunks


def rewrite(source, target, changes):
    """Copies a file with other metadata. A change is None to drop a key, or a function of it."""
    import gguf

    from tests.support.layouts import finish_gguf

    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        change = changes.get(key, lambda value: value)
        if change and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, change(field.contents()), *field.types[:2])
    for tensor in reader.tensors:
        if tensor.name not in changes:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish_gguf(writer)
    return target
