"""A run that was saved with no tokenizer, under a daemon that was asked to probe."""

from tests.support.daemons import verdicts, write_checkpoint, write_config


def test_it_is_said_once_and_hides_no_later_trouble(once, slack):
    write_config(depth="probe")
    for step in (10, 20, 30):
        write_checkpoint("runs/a", step)
        once()
    assert verdicts() == [(10, "warning"), (20, "warning"), (30, "warning")]
    [said] = slack.messages
    assert "not_probed" in said.text
    assert "--base" in str(said)

    write_checkpoint("runs/a", 40, scale=0.5)
    once()
    [_, alert] = slack.messages
    assert "weights_shrinking" in str(alert)
    assert "Go back to: runs/a/checkpoint-30" in str(alert)

    for step in (50, 60):
        write_checkpoint("runs/a", step)
        once()
    [_, _, recovery] = slack.messages
    assert "Recovered" in recovery.text
