"""What it costs to open a save of 1,024 ranks.

    python -m benchmarks.ranks [--layers 32] [--every-chunk] [verl] [dcp]

The model has Llama 3 8B's shapes. torch writes one rank's file, and the others are links to it.
The distributed checkpoint's table also lists Adam's two moments, as torchtitan's does.
"""

import argparse
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = 1024
WIDTH, INNER, KEYS, TOKENS = 4096, 14336, 1024, 131_072


def shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer = {
        **{f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qo"},
        **{f"self_attn.{part}_proj": (KEYS, WIDTH) for part in "kv"},
        **{f"mlp.{part}_proj": (INNER, WIDTH) for part in ("gate", "up")},
        "mlp.down_proj": (WIDTH, INNER),
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,)),
    }
    modules = {
        "model.embed_tokens": (TOKENS, WIDTH),
        "model.norm": (WIDTH,),
        "lm_head": (TOKENS, WIDTH),
    }
    modules |= {
        f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()
    }
    return {f"{name}.weight": shape for name, shape in modules.items()}


def write_verl(folder: Path, layers: int) -> None:
    import torch
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",))
    state = {
        name: DTensor.from_local(torch.zeros(rows // RANKS, *rest).bfloat16(), mesh, [Shard(0)])
        for name, (rows, *rest) in shapes(layers).items()
    }
    first, *others = (folder / f"model_world_size_{RANKS}_rank_{n}.pt" for n in range(RANKS))
    torch.save(state, first)
    for path in others:
        os.link(first, path)


def write_dcp(folder: Path, layers: int) -> None:
    import torch
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    gc.disable()  # It would go over millions of records again and again.
    first, *others = files = [f"__{rank}_0.distcp" for rank in range(RANKS)]
    table = dcp.Metadata({}, storage_data={})
    with (folder / first).open("wb") as data:
        for name, (rows, *rest) in shapes(layers).items():
            start, share = data.tell(), rows // RANKS
            torch.save(torch.zeros(share, *rest).bfloat16(), data)
            corners = [(rank * share, *[0] * len(rest)) for rank in range(RANKS)]
            for key in (name, *(f"optimizer.state.{name}.{m}" for m in ("exp_avg", "exp_avg_sq"))):
                chunks = [
                    dcp.ChunkStorageMetadata(torch.Size(at), torch.Size((share, *rest)))
                    for at in corners
                ]
                properties = dcp.TensorProperties(torch.bfloat16)
                table.state_dict_metadata[key] = dcp.TensorStorageMetadata(
                    properties, torch.Size((rows, *rest)), chunks
                )
                for file, corner in zip(files, corners, strict=True):
                    # Each rank sends its own copy of the name, so the pickle repeats it.
                    index = dcp.MetadataIndex(key.encode().decode(), corner, 0)
                    table.storage_data[index] = _StorageInfo(file, start, data.tell() - start)
    for other in others:
        os.link(folder / first, folder / other)
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(table, file)


def read(folder: Path, every_chunk: bool) -> None:
    """Prints the CPU seconds and the peak megabytes after each step."""
    import resource

    from screener.checkpoints.opening import open_checkpoint
    from screener.sources.local.directories import local_folder

    def report() -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        print(f"{time.process_time():.0f} s, {peak / 1e6:.0f} MB", flush=True)

    tensors = open_checkpoint(local_folder(folder)).weights.tensors
    report()
    for tensor in tensors.values() if every_chunk else ():
        tensor.read_spans([(at, at + 1) for at in range(0, tensor.size, tensor.size // RANKS)])
    report()


def in_child(function: str, folder: str, argument: int) -> list[str]:
    call = f"from benchmarks.ranks import *; {function}(Path({folder!r}), {argument})"
    return subprocess.check_output([sys.executable, "-c", call], text=True).splitlines()


def main() -> None:
    from benchmarks.harness import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=["verl", "dcp"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--every-chunk", action="store_true", help="then read a value of each")
    options, rows = parser.parse_args(), []
    for layout in options.layouts:
        with tempfile.TemporaryDirectory() as folder:
            in_child(f"write_{layout}", folder, options.layers)
            rows.append(
                [
                    layout,
                    len(shapes(options.layers)),
                    *in_child("read", folder, options.every_chunk),
                ]
            )
    print_table(["Layout", "Tensors", "Opened (CPU, peak memory)", "At the end"], rows)


if __name__ == "__main__":
    main()
