"""The function that runs each stage. It fills in a blank stage, and needs no other's result."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.config import architecture, predicts_text
from screener.checkpoints.model_settings import read_model_settings, side_files_digest
from screener.checkpoints.opening import Target
from screener.core.depth import Depth
from screener.core.errors import (
    ChangedError,
    ProbeFailedError,
    UnloadableError,
    UnreadableError,
    UnsupportedError,
)
from screener.core.resources import Resources
from screener.measure.chat.template import ChatTemplate
from screener.measure.embeddings.metrics import measure_embeddings
from screener.measure.faults import check_faults
from screener.measure.faults.structure import check_settings, why_unloadable
from screener.measure.measurement import Description, Signature, Stage
from screener.measure.metrics import task
from screener.measure.metrics.chat import SAMPLE_ANSWERS
from screener.measure.metrics.line import TAKEN
from screener.measure.probe.prober import Prober
from screener.measure.readings import Readings
from screener.measure.recipe import Recipe, digest_of
from screener.measure.tensors.scan import scan_weights
from screener.sources.identity import companions_of, files_digest

_TOO_FAR = "each token would fetch all of its weights again; raise download_cap"


@dataclass(frozen=True)
class StageInputs:
    checkpoint: Checkpoint
    recipe: Recipe
    resources: Resources
    prober: Prober
    no_probe: str | None
    """The reason that no forward pass is possible, if there is one."""


def _embeddings(inputs: StageInputs, blank: Stage) -> Stage:
    checkpoint, files = inputs.checkpoint, inputs.checkpoint.weights.files
    found = measure_embeddings(
        checkpoint,
        inputs.recipe.token_domains,
        sampled=blank.depth is Depth.SAMPLE,
        threads=inputs.resources.thread_count,
    )
    check_faults(checkpoint, found.input_sample, found.output_sample, found.readings)
    check_settings(checkpoint, behaviour := read_model_settings(checkpoint), found.readings)
    description = Description(
        layout=checkpoint.weights.layout,
        architecture=architecture(checkpoint.config),
        parameters=checkpoint.parameters,
        tokenizer_family=checkpoint.vocabulary.family if checkpoint.vocabulary else None,
        cosine_histogram=found.cosine_histogram,
        settings=behaviour,
        side_files=side_files_digest(checkpoint),
    )
    # A file's published hash stands in for its tensors', so a stale shard shows with no download.
    published = {f.name: {f.name: int(f.sha256[:16], 16)} for f in files if f.sha256}
    signature = Signature(files_digest(files), tensor_digests=published)
    return replace(blank, readings=found.readings, description=description, signature=signature)


def _tensors(inputs: StageInputs, blank: Stage) -> Stage:
    readings = Readings()
    signature = scan_weights(inputs.checkpoint, readings, inputs.resources.thread_count)
    is_probed = inputs.recipe.depth is Depth.PROBE
    content = _content(inputs.checkpoint, signature, blank.borrowed) if is_probed else None
    return replace(blank, readings=readings, signature=signature, content=content)


def _content(checkpoint: Checkpoint, signature: Signature, borrowed: str | None) -> str | None:
    """None where the weights' file holds more than tensors, since the rest of it is not hashed."""
    weights = checkpoint.weights
    if weights.config or weights.vocabulary or not signature.tensors_digest:
        return None
    tensors = sorted((name, t.name, t.shape, t.dtype) for name, t in weights.tensors.items())
    sides = sorted((file.name, file.content_stamp) for file in companions_of(checkpoint.folder))
    layout = weights.layout, weights.loads_by_name
    return digest_of(signature.tensors_digest, tensors, layout, sides, borrowed)


def _answers(inputs: StageInputs, blank: Stage) -> Stage:
    readings = Readings() if inputs.no_probe else _generate(inputs.prober, inputs.checkpoint)
    readings.skip([SAMPLE_ANSWERS], inputs.no_probe or "")
    return replace(blank, readings=readings)


def add_answers(readings: Readings, checkpoint: Checkpoint, recipe: Recipe, prober: Prober) -> None:
    """Follow a forward pass with the answers that are cheap, while its model is still open."""
    if not recipe.generates or readings.get("nonfinite_outputs"):
        return
    if ChatTemplate.of(checkpoint):
        readings.merge(_generate(prober, checkpoint, always=False))
    for domain, prompts in recipe.prompts.items():
        metrics = [metric.name.format(domain=domain) for metric in task.GENERATED]
        options = {"domain": domain, "prompts": prompts}
        readings.merge(_generate(prober, checkpoint, "answer_prompts", metrics, **options))


def _generate(
    prober: Prober,
    checkpoint: Checkpoint,
    name: str = "generate",
    metrics: Sequence[str] = (SAMPLE_ANSWERS,),
    **options: object,
) -> Readings:
    """The forward pass has worked, so a failure here says nothing of the checkpoint."""
    if any(tensor.remote for tensor in checkpoint.weights.tensors.values()):
        return Readings(unchecked=dict.fromkeys(metrics, _TOO_FAR))
    try:
        readings: Readings = prober.run(name, checkpoint, **options)
    except (ProbeFailedError, UnreadableError) as error:
        return Readings(unchecked=dict.fromkeys(metrics, str(error)))
    return readings


def _probe(inputs: StageInputs, blank: Stage) -> Stage:
    """A checkpoint that cannot be run has reached only the depth of its weights."""
    readings, reason, recipe = Readings(), inputs.no_probe, inputs.recipe
    if not reason:
        try:
            if refusal := why_unloadable(inputs.checkpoint):
                raise UnloadableError(refusal)
            readings = inputs.prober.run(
                "score", inputs.checkpoint, **recipe.probe_options, follow_up=not recipe.generates
            )
            add_answers(readings, inputs.checkpoint, recipe, inputs.prober)
            return replace(blank, readings=readings)
        except UnloadableError as error:
            readings.record("unloadable", 1, evidence=(reason := str(error)))
        except ProbeFailedError as error:
            readings.record("probe_failed", 1, evidence=(reason := str(error)))
        except UnreadableError as error:
            reason = str(error)
    if not readings.values:
        skipped = predicts_text(inputs.checkpoint.config)
        readings.record("probe_skipped", skipped, evidence=reason.rstrip("."))
    readings.skip((m.name for m in recipe.measured_metrics if m.depth is Depth.PROBE), reason)
    return replace(blank, readings=readings, depth=Depth.WEIGHTS)


def _line(inputs: StageInputs, blank: Stage) -> Stage:
    """The forward pass has worked, so a failure here says nothing of the checkpoint."""
    line, readings = inputs.recipe.line, Readings()
    assert line
    options = {"reference": inputs.recipe.reference, "domain": line.domain, "basis": line.reference}
    with ExitStack() as stack:
        base = Target(line.base, stack)
        if base.fingerprint != line.fingerprint:
            raise ChangedError(f"{line.base.name} has changed since it was measured.")
        try:
            with suppress(UnsupportedError):  # Past the download cap, it is read by range.
                base.download(inputs.resources)
            readings = inputs.prober.run("line", inputs.checkpoint, base.checkpoint, **options)
        except (ProbeFailedError, UnreadableError) as error:
            readings.record(TAKEN, 0, evidence=str(error), reference=line.reference)
    return replace(blank, readings=readings)


RUNNERS: dict[str, Callable[[StageInputs, Stage], Stage]] = {
    "sample": _embeddings,
    "embeddings": _embeddings,
    "weights": _tensors,
    "probe": _probe,
    "answers": _answers,
    "line": _line,
}
