"""Tiny real transformers models and a real tokenizer, made on the spot."""

import copy
import functools
import inspect
import textwrap

END = "<|end|>"


def corpus():
    """A few hundred kilobytes of English and code that every Python installation has."""
    import argparse
    import pydoc_data.topics

    topics = pydoc_data.topics.topics
    prose = "\n".join(topics[name] for name in sorted(topics))
    return prose[:300_000] + inspect.getsource(argparse) + inspect.getsource(textwrap)


def train_tokenizer(documents, size=1024):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(documents, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


@functools.cache
def _trained_tokenizer(vocab_size):
    return train_tokenizer(corpus().splitlines(), vocab_size)


def tiny_tokenizer(vocab_size=768):
    """A copy, so that a test may add tokens to it."""
    return copy.deepcopy(_trained_tokenizer(vocab_size))


def tiny_llama(seed=0, **overrides):
    """Random weights. Pass tie_word_embeddings=True for a tied head."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    settings = {
        "vocab_size": 768,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**settings | overrides)).eval()


@functools.cache
def training_sequences(length=32):
    import torch

    ids = torch.tensor(tiny_tokenizer()(corpus())["input_ids"])
    return ids[: len(ids) // length * length].view(-1, length)


def train(model, steps, *, learning_rate=5e-3, seed=0, sequences=None):
    import torch

    sequences = training_sequences() if sequences is None else sequences
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    model.train()
    for _ in range(steps):
        batch = sequences[torch.randint(len(sequences), (8,), generator=generator)]
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@functools.cache
def _trained_state(tied):
    return train(tiny_llama(tie_word_embeddings=tied), steps=80).state_dict()


def trained_llama(tied=False):
    """A fresh copy of a briefly trained model, which the caller may damage."""
    model = tiny_llama(tie_word_embeddings=tied)
    model.load_state_dict(_trained_state(tied))
    return model


def save(model, folder, *, tokenizer=True, **options):
    """Save as users do. Options go to save_pretrained, such as max_shard_size="40KB"."""
    model.save_pretrained(folder, **options)
    if tokenizer:
        (tiny_tokenizer() if tokenizer is True else tokenizer).save_pretrained(folder)
    return folder
