"""Shows the loss along the line from a base through its tune."""

from screener.core.choices import Format
from screener.judge.judgement import Result
from screener.judge.pairing import ROUNDING
from screener.measure.metrics.line import SCALES, TAKEN, along_line
from screener.reports.tables import Column, print_note, print_rows

_NAMES: dict[float, str] = {0: "0, the base", 1: "1, the tune"}


def line_in_words(result: Result) -> list[str]:
    """What more or less of the update would do. It is empty if that was not tried."""
    values = result.measurement.readings.values
    if not (headroom := values.get("headroom")):
        return []
    less = (values.get(metric) for metric in ("overshoot", "prose_regained"))
    sentences = [
        headroom.evidence,
        *(each.evidence for each in less if each and each.value > ROUNDING),
    ]
    return [f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences]


def print_line(result: Result, output: Format) -> None:
    readings = result.measurement.readings
    if not (sentences := line_in_words(result)):
        return
    domains = dict.fromkeys([readings.values[TAKEN].evidence, "prose"])
    rows = [
        {"domain": domain, **losses}
        for domain in domains
        if (losses := readings.vectors.get(along_line(domain)))
    ]
    scales = (Column(f"{each:g}", _NAMES.get(each, f"{each:g}"), ".4f") for each in SCALES)
    title = "Bits per byte on a sample of passages, with less and more of the update"
    print_rows(rows, [Column("domain", "text"), *scales], output, title=title, gap=True)
    print_note(" ".join(sentences), output)
