"""The probe's speed, standard errors and memory, and a check for whoever has a GPU."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from benchmarks.harness import median_seconds, print_table, public_model
from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.opening import open_checkpoint
from screener.core.resources import Resources
from screener.measure.probe.loading import open_model
from screener.measure.probe.measuring import measure
from screener.measure.probe.model import LanguageModel
from screener.measure.probe.prober import Prober
from screener.measure.probe.reference import load_reference
from screener.measure.readings import Readings
from screener.sources.local.directories import local_folder

MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M")
REFERENCE = load_reference({})
HEADLINE = ("hidden_dispersion", *(f"bits_per_byte_{domain}" for domain in REFERENCE))
CPU = Resources(device="cpu")
BATCH = 16
AGREEMENT = 1e-3

Sequences = Sequence[list[int]]


def checkpoint_of(model: str) -> Checkpoint:
    return open_checkpoint(
        local_folder(Path(model) if Path(model).is_dir() else public_model(model))
    )


def sequences_for(model: LanguageModel) -> list[list[int]]:
    texts = [passage for text in REFERENCE.values() for passage in text.passages]
    return sorted(model.tokenizer(texts)["input_ids"], key=len)


@torch.inference_mode()
def bare_pass(network: PreTrainedModel, sequences: Sequences) -> None:
    """Logits for length-sorted batches, with no tokenizing, mask, loss or metric."""
    for start in range(0, len(sequences), BATCH):
        batch = sequences[start : start + BATCH]
        ids = torch.tensor([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
        network(ids.to(network.device), use_cache=False).logits[0, 0, 0].item()


@torch.inference_mode()
def papers_procedure(network: PreTrainedModel, sequences: Sequences) -> None:
    """One sequence at a time: a pass for its loss, a pass for its states, and all their pairs."""
    for sequence in sequences:
        ids = torch.tensor([sequence], device=network.device)
        network(ids, labels=ids, use_cache=False).loss.item()
        states = network(ids, output_hidden_states=True, use_cache=False).hidden_states[-1][0]
        units = torch.nn.functional.normalize(states)
        (units @ units.T).mean().item()


def speed_row(name: str, model: LanguageModel, repeats: int) -> list[str]:
    network, sequences = model.network, sequences_for(model)
    sides: list[Callable[[], object]] = [
        partial(measure, network, model.tokenizer, REFERENCE),
        partial(bare_pass, network, sequences),
        partial(papers_procedure, network, sequences),
    ]
    bare_pass(network, sequences[:BATCH])
    # In turns, so that a busy spell on the machine falls on all three.
    rounds = [[median_seconds(side, repeats=1) for side in sides] for _ in range(repeats)]
    probe, bare, paper = map(statistics.median, zip(*rounds, strict=True))
    times = [f"{seconds:.1f} s" for seconds in (probe, bare, paper)]
    tokens = sum(map(len, sequences))
    return [name, f"{tokens:,}", *times, f"{probe / bare:.2f}", f"{paper / probe:.2f}"]


def print_speeds(models: Iterator[tuple[str, LanguageModel]], repeats: int) -> None:
    times = ["Probe", "Bare batched pass", "Paper's procedure"]
    ratios = ["Probe / bare (target ≤ 1.25)", "Paper / probe (target ≥ 2)"]
    rows = (speed_row(name, model, repeats) for name, model in models)
    print_table(["Model", "Tokens", *times, *ratios], rows)


def loaded(names: Sequence[str]) -> Iterator[tuple[str, LanguageModel]]:
    for name in names:
        with open_model(checkpoint_of(name), CPU) as model:
            yield name, model


def probe(name: str, device: str) -> Readings:
    with closing(Prober(Resources(device=device))) as prober:
        return prober.run(checkpoint_of(name), REFERENCE)


def print_errors(names: Sequence[str]) -> None:
    def row(name: str, model: LanguageModel) -> list[str]:
        values = measure(model.network, model.tokenizer, REFERENCE).values
        readings = [values[metric] for metric in HEADLINE]
        return [name, *(f"{r.value:.3g} ± {(r.stderr or 0) / r.value:.1%}" for r in readings)]

    print_table(["Model", *HEADLINE], (row(name, model) for name, model in loaded(names)))


@contextmanager
def synthetic_checkpoint(tokenizer_from: str) -> Iterator[Checkpoint]:
    """A 13 MB model, quick to probe and yet large enough to show if one is kept."""
    with open_model(checkpoint_of(tokenizer_from), CPU) as donor:
        tokenizer = donor.tokenizer
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    with tempfile.TemporaryDirectory() as scratch:
        AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        yield open_checkpoint(local_folder(Path(scratch)))


def print_memory(name: str, count: int) -> None:
    text = {"prose": REFERENCE["prose"].of(REFERENCE["prose"].passages[:4])}
    rows = []
    with synthetic_checkpoint(name) as checkpoint, closing(Prober(CPU)) as prober:
        for number in range(1, count + 1):
            prober.run(checkpoint, text)
            if number in (1, count // 4, count // 2, count):
                time.sleep(1)  # The worker tidies up after it has answered.
                held = max(child.memory_info().rss for child in psutil.Process().children())
                rows.append([number, f"{held / 1e6:.0f} MB"])
    print_table(["Checkpoints probed", "Idle worker"], rows)


def print_agreement(names: Sequence[str], device: str) -> bool:
    rows, agree = [], True
    for name in names:
        on_cpu, on_gpu = probe(name, "cpu").values, probe(name, device).values
        gaps = {m: abs(on_gpu[m].value / r.value - 1) for m, r in on_cpu.items() if r.value}
        worst = max(gaps, key=gaps.__getitem__)
        rows.append([name, worst, f"{gaps[worst]:.1e}"])
        agree &= gaps[worst] < AGREEMENT
    print_table(["Model", "Furthest from the CPU", f"Relative gap (target < {AGREEMENT})"], rows)
    return agree


def seven_billion(tokenizer_from: str, device: str) -> Iterator[tuple[str, LanguageModel]]:
    """Llama 2 7B's blocks, which are LlamaConfig's defaults, with random float32 weights."""
    for _, donor in loaded([tokenizer_from]):
        with torch.device(device):
            config = LlamaConfig(vocab_size=len(donor.tokenizer))
            network = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        yield "synthetic 7B", LanguageModel(network.eval(), donor.tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hub names or folders")
    parser.add_argument("--repeats", type=int, default=3)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--errors", action="store_true", help="standard errors on the built-in text")
    mode.add_argument("--memory", type=int, metavar="N", help="the worker's size over N probes")
    mode.add_argument("--gpu", metavar="DEVICE", help="cuda or mps; the 7B model needs 32 GB")
    options = parser.parse_args()
    if options.errors:
        print_errors(options.models)
    elif options.memory:
        print_memory(options.models[0], options.memory)
    elif options.gpu:
        agree = print_agreement(options.models, options.gpu)
        print_speeds(seven_billion(options.models[0], options.gpu), options.repeats)
        if not agree:
            raise SystemExit(f"{options.gpu} disagrees with the CPU.")
    else:
        print_speeds(loaded(options.models), options.repeats)


if __name__ == "__main__":
    main()
