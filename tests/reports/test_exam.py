"""Every interface says what a tiny model lost when its head was made too sure of itself."""

import re
from pathlib import Path

from tests.support.models import save, trained_llama
from tests.support.slack import FakeSlack

LOST = re.compile(r"Lost against (its base|A):[^.]*prose \d+% to \d+%")


def test_each_interface_names_what_was_lost(cli, monkeypatch):
    model = trained_llama()
    save(model, Path("base"))
    for step in (10, 20):
        model.lm_head.weight.data *= 2
        save(model, Path(f"runs/sft/checkpoint-{step}"))

    with FakeSlack(interval=0) as slack:
        for name, value in slack.webhook_environment.items():
            monkeypatch.setenv(name, value)
        cli("watch", "--once", "--dir", "runs", "--base", "base")
        assert LOST.search(slack.messages[0].text)

    checked = cli("check", "runs/sft", "--base", "base").out
    assert LOST.search(checked)
    assert "(the model has no chat template)" in checked
    history = cli("history", "runs/sft").out
    assert LOST.search(history)
    assert "Ship nothing" in history
    assert LOST.search(cli("diff", "base", "runs/sft/checkpoint-20", "--html", "diff.html").out)
    cli("report", "runs/sft", "--html", "report.html")
    for page in ("diff.html", "report.html"):
        assert LOST.search(Path(page).read_text(encoding="utf-8"))

    assert re.search(r">[\d.]+%</text>", Path("report.html").read_text(encoding="utf-8"))

    exam = cli("history", "runs/sft", "--format", "json").json[-1]["exam"]
    prose = exam["abilities"][0]
    assert (exam["baseline"], prose["metric"], prose["outcome"]) == (
        "base",
        "ability_prose",
        "lost",
    )
    assert prose["change"] < -prose["margin"] < 0
