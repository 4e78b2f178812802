"""What shows with no forward pass, on real weights."""

from pathlib import Path

import pytest
import torch

import screener
from tests.support.models import corpus, save, tiny_llama, train, train_tokenizer, trained_llama


def messages(target, **options):
    result = screener.screen(target, **{"depth": "weights"} | options)
    return {finding.rule: finding.message for finding in result.findings}


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_ranks_that_shared_a_seed_show_after_training(ranks):
    model = tiny_llama(
        hidden_size=96, intermediate_size=192, num_key_value_heads=4, num_attention_heads=4
    )
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            axis = int("o_proj" in name or "down_proj" in name)
            weight.data = torch.cat([weight.data.chunk(ranks, axis)[0]] * ranks, axis)
    found = messages(save(train(model, steps=10), Path("run/checkpoint-10")))
    assert ("slices_alike" in found) == (ranks > 1)


@pytest.mark.parametrize(("step", "fires"), [(1100, True), (4000, False)])
def test_the_head_may_grow_only_as_the_run_ages(step, fires):
    model = trained_llama()
    save(model, Path("run/checkpoint-1000"))
    model.lm_head.weight.data *= 2
    save(model, Path(f"run/checkpoint-{step}"))
    assert ("head_growing" in messages("run", depth="embeddings")) == fires


def test_the_script_whose_rows_moved_is_named_with_its_tokens():
    cyrillic = {ord("a") + n: ord("\N{CYRILLIC SMALL LETTER A}") + n for n in range(26)}
    tokenizer = train_tokenizer([corpus(), corpus().translate(cyrillic)], 768)
    model = trained_llama()
    save(model, Path("base"), tokenizer=tokenizer)
    foreign = [
        n for n in range(768) if "\N{CYRILLIC SMALL LETTER A}" <= tokenizer.decode(n)[-1] < "ѐ"
    ]
    model.lm_head.weight.data[foreign] += model.lm_head.weight.std()
    found = messages(save(model, Path("tune"), tokenizer=tokenizer), base="base")
    assert "the rows for Cyrillic moved" in found["script_drifting"]
    named = found["script_drifting"].partition("“")[2].partition("”")[0]
    assert named in {tokenizer.decode(n).strip() for n in foreign}
