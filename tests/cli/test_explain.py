from pathlib import Path

from screener.measure.metrics import catalog


def test_a_rule_is_explained_with_the_params_in_force(cli):
    Path("mine.yaml").write_text("extends: [default]\nparams: {collapse_ratio: 0.31}\n")
    told = cli("explain", "collapsed", "--policy", "mine.yaml").out
    assert "severity: critical" in told
    assert "collapse_ratio = 0.31" in told
    assert "hidden_dispersion (how far apart" in " ".join(told.split())


def test_a_name_of_both_a_rule_and_a_metric_gives_both(cli):
    rule, metric = cli("explain", "dead_tensors", "--format", "json").json
    assert (rule["rule"], metric["depth"]) == ("dead_tensors", "weights")
    assert "dead_tensors" in metric["read_by"]


def test_a_rule_is_explained_in_words_and_a_metric_is_found_by_its_title(cli):
    told = cli("explain", "ability_fell").out
    assert "says: The model has lost ability in <fallen_abilities>" in told
    assert "{evidence" not in told
    assert "metric: ability_relevance" in cli("explain", "answering the question").out


def test_a_param_names_the_rules_that_read_it(cli):
    [param] = cli("explain", "max_zero_share", "--format", "json").json
    assert (param["value"], param["read_by"]) == (0.05, "head_zeroed, input_zeroed")


def test_a_param_keeps_its_meaning_when_it_is_changed(cli):
    Path("mine.yaml").write_text(
        "params: {collapse_ratio: 0.3, widest: 9}\nmeanings: {widest: The most dimensions.}\n"
        "rules: [{name: wide, severity: notice, when: now.width > params.widest}]"
    )
    assert "share of its peak" in cli("explain", "collapse_ratio", "--policy", "mine.yaml").out
    assert "meaning: The most dimensions." in cli("explain", "widest", "--policy", "mine.yaml").out
    Path("slip.yaml").write_text("meanings: {colapse_ratio: A share.}")
    assert (
        "Did you mean 'collapse_ratio'" in cli("explain", "collapsed", "--policy", "slip.yaml").err
    )


def test_a_rule_gives_the_bars_that_its_param_does_not(cli):
    assert "2.5 for answering the question" in cli("explain", "ability_fell").out


def test_every_metric_is_listed(cli):
    listed = [row["metric"] for row in cli("explain", "--format", "json").json]
    assert listed == [metric.name for metric in catalog.expand()]


def test_a_slip_gets_a_suggestion(cli):
    outcome = cli("explain", "colapsed")
    assert (outcome.code, "collapsed" in outcome.err) == (2, True)
