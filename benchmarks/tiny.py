"""A Llama small enough to train from scratch in half a minute on one core, and its batches."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

LENGTH = 64

Loss = Callable[[PreTrainedModel, torch.Tensor], torch.Tensor]


def new_model(
    vocab_size: int, *, seed: int, tied: bool = False, layers: int = 2, experts: int = 0
) -> PreTrainedModel:
    torch.manual_seed(seed)
    shape = {
        "vocab_size": vocab_size,
        "hidden_size": 64,
        "intermediate_size": 64 if experts else 128,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": LENGTH,
        "tie_word_embeddings": tied,
        "bos_token_id": None,
        "eos_token_id": 0,
        "use_cache": False,
    }
    if experts:
        return MixtralForCausalLM(MixtralConfig(**shape, num_local_experts=experts))
    return LlamaForCausalLM(LlamaConfig(**shape))


def pack(tokenizer: PreTrainedTokenizerBase, documents: Sequence[str]) -> torch.Tensor:
    """The documents end to end, as token ids of shape (sequences, LENGTH)."""
    encoded = tokenizer([text + "\n" for text in documents], verbose=False)["input_ids"]
    ids = torch.tensor(list(itertools.chain.from_iterable(encoded)))
    return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


def batches(
    pools: Mapping[str, torch.Tensor], mix: Mapping[str, float], size: int, *, seed: int
) -> Iterator[torch.Tensor]:
    """Endless batches that draw on each domain's sequences in the proportions of ``mix``."""
    generator = torch.Generator().manual_seed(seed)
    sequences = torch.cat([pools[domain] for domain in mix])
    odds = torch.cat([torch.full((len(pools[d]),), mix[d] / len(pools[d])) for d in mix])
    while True:
        yield sequences[torch.multinomial(odds, size, generator=generator)]


def warm_cosine(step: int, total: int) -> float:
    """The share of the peak learning rate: up over a tenth of the run, then down to a tenth."""
    return min(1.0, 10 * step / total) * (0.55 + 0.45 * math.cos(math.pi * step / total))


def next_token_loss(model: PreTrainedModel, batch: torch.Tensor) -> torch.Tensor:
    return model(input_ids=batch, labels=batch).loss


def train(
    model: PreTrainedModel,
    data: Iterator[torch.Tensor],
    steps: int,
    *,
    learning_rate: float = 5e-3,
    loss: Loss = next_token_loss,
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model.train()
    for step in range(1, steps + 1):
        take_step(optimizer, loss(model, next(data)), learning_rate * warm_cosine(step, steps))
    model.eval()


def take_step(optimizer: torch.optim.Optimizer, loss: torch.Tensor, learning_rate: float) -> float:
    """Gives the gradient's norm before clipping."""
    (group,) = optimizer.param_groups
    group["lr"] = learning_rate
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


@torch.no_grad()
def mean_loss(model: PreTrainedModel, sequences: torch.Tensor) -> float:
    """Nats per token, without dropout."""
    was_training = model.training
    model.eval()
    total = sum(len(batch) * next_token_loss(model, batch).item() for batch in sequences.split(8))
    model.train(was_training)
    return total / len(sequences)
