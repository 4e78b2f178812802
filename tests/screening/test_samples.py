"""A tiny chat model that has learnt to answer, and one that has learnt never to stop."""

import shutil
from pathlib import Path

import pytest
import torch

from screener.measure.answers import QUESTIONS, Answer, answers_in
from screener.measure.measurer import Measurer
from screener.measure.probe.prober import Prober
from screener.measure.probe.runtime.loading import open_model
from screener.measure.probe.tasks.generate import generate
from screener.measure.readings import Readings
from tests.daemon.conftest import WatchedMeasurer
from tests.support.chats import CLOSE, CLOSE_ID, chat_llama, chat_tokenizer, save_chat
from tests.support.probing import CPU, checkpoint_at

POLICY = """
extends: []
rules:
  - name: rambles
    severity: warning
    when: now.end_of_turn_probability < 0.1
    message: It does not stop. {evidence.sample_answers}
"""
LOOP = "[red]<b>\x1b[2J\nNo. "


def asked(question):
    turns = [{"role": "user", "content": question}]
    return chat_tokenizer().apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def taught(answer):
    model, reply = chat_llama(initializer_range=0.02), chat_tokenizer()(answer)["input_ids"]
    optimizer, prompts = torch.optim.Adam(model.parameters(), 1e-2), list(map(asked, QUESTIONS))
    for prompt in prompts * 14:
        labels = torch.tensor([[-100] * len(prompt) + reply])
        model(torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    save_chat(folder / "checkpoint-1", model=taught(f"Yes.{CLOSE}" * 3))
    save_chat(folder / "checkpoint-2", model=taught(LOOP * 5))
    return folder


@pytest.fixture
def generated(run, monkeypatch):
    """The checkpoints that were made to answer."""
    shutil.copytree(run, "run")
    Path("policy.yaml").write_text(POLICY)
    names, real = [], Prober.run

    def noting(prober, task, checkpoint, **options):
        if task == "generate":
            names.append(Path(checkpoint.folder.name).name)
        return real(prober, task, checkpoint, **options)

    monkeypatch.setattr(Prober, "run", noting)
    return names


def test_streamed_answers_in_one_batch_are_those_of_transformers_alone(tmp_path):
    plain, prompts = chat_llama(), list(map(asked, QUESTIONS))
    expected = [
        plain.generate(torch.tensor([p]), max_new_tokens=8, do_sample=False)[0, len(p) :].tolist()
        for p in prompts
    ]
    with open_model(checkpoint_at(save_chat(tmp_path)), CPU) as model:
        assert model.generate(prompts, {CLOSE_ID}, 8) == expected


def test_answers_that_end_are_counted(run):
    with open_model(checkpoint_at(run / "checkpoint-1"), CPU) as model:
        readings = generate(model)
    assert (readings.get("unended_share"), readings.get("repeated_share")) == (0, 0)
    assert readings.values["sample_answers"].evidence.endswith("answered “Yes.” and stopped.")
    assert answers_in(readings) == [Answer(each, "Yes.", stopped=True) for each in QUESTIONS]


def test_streamed_weights_answer_only_for_a_finding(run):
    with open_model(checkpoint_at(run / "checkpoint-1"), CPU) as model:
        assert not model.resident
        assert generate(model, always=False) == Readings()


def test_every_save_answers_once_and_they_stay_text(cli, generated):
    good, bad = cli("check", "run", "--policy", "policy.yaml", "--format", "json").json
    assert good["metrics"]["unended_share"] == 0
    assert bad["metrics"]["unended_share"] == 1
    assert bad["metrics"]["repeated_share"] > 0.5
    assert bad["metrics"]["alike_share"] > 0.5
    message = bad["findings"][0]["message"]
    assert r"it answered “[red]<b>\x1b[2J\nNo. [red]" in message
    assert message.endswith("had not stopped after 64 tokens.")
    table = cli("check", "run", "--policy", "policy.yaml").out
    assert r"[red]<b>\x1b[2J" in table
    assert sorted(generated) == ["checkpoint-1", "checkpoint-2"]


def test_the_daemons_first_word_has_the_answer(cli, generated, monkeypatch):
    measurer = WatchedMeasurer()
    monkeypatch.setattr("screener.daemon.daemon.make_measurer", lambda *_, **__: measurer)
    told = cli("watch", "--once", "--dir", "run", "--policy", "policy.yaml").out
    Measurer.close(measurer)
    assert sorted(generated) == ["checkpoint-1", "checkpoint-2"]
    assert r"“[red]<b>\x1b[2J" in told


@pytest.fixture
def streamed(monkeypatch):
    """As for a model that is too large to answer at every save."""
    monkeypatch.setattr("screener.measure.stages.add_answers", lambda *_: None)


def test_a_larger_model_answers_when_a_finding_asks(cli, generated, streamed):
    good, bad = cli("check", "run", "--policy", "policy.yaml", "--format", "json").json
    assert "sample_answers" not in good["metrics"]
    assert "it answered" in bad["findings"][0]["message"]
    assert generated == ["checkpoint-2"]


def test_a_model_of_any_size_answers_from_streamed_weights(run, monkeypatch):
    with open_model(checkpoint_at(run / "checkpoint-2"), CPU) as model:
        monkeypatch.setattr(model.network, "num_parameters", lambda: 70e9)
        readings = generate(model)
        assert generate(model) == readings
    assert readings.values["sample_answers"].evidence.endswith("had not stopped after 32 tokens.")
