"""Every run of the study: what it starts from, how it trains, and what goes wrong in it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum


class Fault(StrEnum):
    """Each comment says what a run's ``strength`` means."""

    BLOW_UP = "blow-up"  # Factor on the learning rate.
    SQUEEZE = "squeeze"  # Weight of a loss that pulls the final states together.
    DECAY = "decay"  # Share of each weight that decay removes over the faulty steps.
    SHUFFLED = "shuffled"  # Share of labels that are shuffled.
    REPEATED = "repeated"  # Share of each batch that is the same as in the last one.
    OVERFIT = "overfit"  # Passes over a small training set.
    FORGETTING = "forgetting"  # Factor on the learning rate, with one language left out.
    STARVED = "starved"  # Divisor of the learning rate.
    WRONG_DATA = "wrong-data"  # The declared domain is missing from the mix.
    FROZEN_TOKENS = "frozen-tokens"  # Tokens are added, and the embeddings are not trained.
    UNSEEN_TOKENS = "unseen-tokens"  # Tokens are added, and the data never has them.
    CUT_SHORT = "cut-short"  # Divisor of the number of steps.
    SHARED_SEED = "shared-seed"  # Tensor-parallel ranks that draw their slices from one seed.
    ROUTER = "router"  # Factor on the balancing loss, whose sign is wrong.
    # For the rest, the factor that the learning rate of those weights reaches at the last step.
    ATTENTION = "attention"
    ONE_ATTENTION = "one-attention"
    ONE_MLP = "one-mlp"
    EXPERTS = "experts"
    HEAD = "head"
    EVERYTHING = "everything"


RAMPED = {
    Fault.ATTENTION: r"[qk]_proj",
    Fault.ONE_ATTENTION: r"\.2\.self_attn",
    Fault.ONE_MLP: r"\.1\.mlp",
    Fault.EXPERTS: r"\.1\.mlp\.experts",
    Fault.HEAD: r"lm_head",
    Fault.EVERYTHING: r"",
}
"""The weights whose learning rate creeps up, which makes a small model as unstable as a large."""
INSTABILITIES = (*RAMPED, Fault.ROUTER, Fault.SHARED_SEED)


@dataclass(frozen=True)
class Run:
    name: str
    saves: tuple[int, ...]
    """The steps at which it saves a checkpoint."""
    learning_rate: float
    batch: int
    mix: Mapping[str, float] = field(default_factory=lambda: {"prose": 1.0})
    schedule: str = "cosine"
    """``cosine`` with warm-up, ``constant``, or ``restarts``: two cosine cycles."""
    from_scratch: bool = False
    lora: bool = False
    domain: str | None = None
    """What the user tells screener that the run is for."""
    adds_tokens: bool = False
    random_rows: bool = False
    """Whether added tokens' rows are drawn at random, and not put at the mean."""
    fault: Fault | None = None
    strength: float = 1.0
    trunk: "Run | None" = None
    """A healthy run whose checkpoints, optimizer and schedule this one shares up to ``start``."""
    start: int = 0
    control: str | None = None
    """The name of the same tune done properly."""

    def branch(self, start: int, saves: tuple[int, ...], fault: Fault, strength: float) -> "Run":
        """This run, with a fault that sets in after step ``start``."""
        return replace(self.spoiled(fault, strength), trunk=self, start=start, saves=saves)

    def spoiled(self, fault: Fault, strength: float = 1.0) -> "Run":
        """This run, with a fault from its first step. Most are saved only at their end."""
        name = f"{self.name}_{fault}_{strength:g}"
        saves = self.saves if self.adds_tokens else self.saves[-1:]
        if fault is Fault.CUT_SHORT:
            saves = (round(saves[-1] / strength),)
        return replace(
            self, name=name, saves=saves, fault=fault, strength=strength, control=self.name
        )


@dataclass(frozen=True)
class Lineage:
    """One base model and the runs that descend from it."""

    name: str
    seed: int
    runs: tuple[Run, ...]
    hub_model: str | None = None
    """None for a tiny model, whose first run makes the base."""
    shape: Mapping[str, int] = field(default_factory=dict)
    """Options of ``tiny.new_model``."""

    @property
    def tied(self) -> bool:
        return self.seed % 2 == 0 and not self.shape


_GENERAL = {"prose": 0.9, "code": 0.08, "math": 0.02}


def _domain_tune(tune: Run, domain: str) -> Run:
    name = tune.name.replace("prose", domain)
    return replace(tune, name=name, domain=domain, mix={domain: 0.5, "prose": 0.5})


def _with_tokens(tune: Run) -> Run:
    return replace(tune, name=tune.name.replace("prose", "tokens"), adds_tokens=True)


def _tiny_runs() -> Iterator[Run]:
    saves = (1, 4, 10, 20, 40, 80, 120, 160, 240, 320, 400, 480, 560, 640)
    pretrain = Run("pretrain", saves, 6e-3, 16, _GENERAL, from_scratch=True)
    hasty = replace(pretrain, name="no-warm-up", schedule="constant", learning_rate=1e-2)
    prose = Run("prose", (20, 40, 60, 80), 1e-3, 8)
    lora = replace(prose, name="lora-prose", lora=True, learning_rate=3e-3, saves=(20, 40, 60))
    brisk = replace(prose, learning_rate=4e-3)
    math, code = _domain_tune(prose, "math"), _domain_tune(brisk, "code")
    lora_math = _domain_tune(lora, "math")
    tokens, lora_tokens = (_with_tokens(replace(run, saves=(30, 60))) for run in (prose, lora))
    yield from (pretrain, replace(hasty, saves=(5, 10, 20, 40, 60, 80)), prose, lora)
    yield replace(prose, name="restarts", schedule="restarts", saves=(15, 30, 45, 60, 75, 90))
    drawn = replace(tokens, name="drawn-tokens", random_rows=True)
    yield from (math, code, lora_math, tokens, lora_tokens, drawn)

    in_pretraining = {
        Fault.BLOW_UP: (5, 20, 100),
        Fault.SQUEEZE: (10,),
        Fault.DECAY: (0.3, 0.7),
        Fault.SHUFFLED: (1,),
        Fault.REPEATED: (1,),
    }
    for fault, strengths in in_pretraining.items():
        yield from (pretrain.branch(320, (340,), fault, strength) for strength in strengths)
    in_a_tune = {
        Fault.BLOW_UP: (10, 50),
        Fault.SQUEEZE: (0.3, 3, 30),
        Fault.DECAY: (0.1, 0.25, 0.5),
        Fault.SHUFFLED: (0.2, 0.6, 1),
        Fault.REPEATED: (0.5, 1),
    }
    for fault, strengths in in_a_tune.items():
        yield from (prose.branch(40, (60, 80), fault, strength) for strength in strengths)
    yield from (lora.branch(40, (60,), Fault.BLOW_UP, strength) for strength in (30, 300))
    long_tune = replace(prose, learning_rate=3e-3)
    for passes in (5, 20, 40):
        yield replace(long_tune.spoiled(Fault.OVERFIT, passes), saves=(40, 80))
    yield from (math.spoiled(Fault.FORGETTING, strength) for strength in (0.3, 1, 4))
    yield replace(code.spoiled(Fault.FORGETTING, 1), domain=None)
    yield from (math.spoiled(Fault.STARVED, strength) for strength in (10, 50, 500))
    yield from (code.spoiled(Fault.STARVED, 100), lora_math.spoiled(Fault.STARVED, 30))
    yield from (run.spoiled(Fault.CUT_SHORT, 20) for run in (math, code, lora_math))
    yield math.spoiled(Fault.WRONG_DATA)
    yield from (run.spoiled(Fault.FROZEN_TOKENS) for run in (tokens, lora_tokens))
    yield from (run.spoiled(Fault.UNSEEN_TOKENS) for run in (tokens, drawn))


_EVERY_LOG = tuple(range(25, 401, 25))
_BILINGUAL = {"prose": 0.75, "cyrillic": 0.15, "code": 0.08, "math": 0.02}


def _stable_runs() -> Iterator[Run]:
    pretrain = Run("pretrain", (2, 10, *_EVERY_LOG), 4e-3, 8, _BILINGUAL, from_scratch=True)
    yield from (pretrain, replace(pretrain, name="steady", schedule="constant"))


def _unstable(trunk: Run, faults: Mapping[Fault, float]) -> Iterator[Run]:
    for fault, strength in faults.items():
        yield trunk.branch(150, _EVERY_LOG[6:], fault, strength)


def _deep_runs() -> Iterator[Run]:
    pretrain, steady = _stable_runs()
    yield from (pretrain, steady, replace(pretrain, name="restarts", schedule="restarts"))
    yield replace(pretrain, name="hot", learning_rate=1e-2)
    yield from _unstable(pretrain, {Fault.HEAD: 2000, Fault.EVERYTHING: 2000})
    in_blocks = dict.fromkeys((Fault.ATTENTION, Fault.ONE_ATTENTION, Fault.ONE_MLP), 5000)
    yield from _unstable(steady, {**in_blocks, Fault.HEAD: 200, Fault.EVERYTHING: 200})
    yield from (
        replace(pretrain.spoiled(Fault.SHARED_SEED, ranks), saves=(25, 100)) for ranks in (2, 4)
    )
    tune = Run("bilingual", (80,), 1e-3, 8, _BILINGUAL)
    yield from (tune, replace(tune, name="brisk", learning_rate=3e-3))
    yield from (tune.spoiled(Fault.FORGETTING, strength) for strength in (0.1, 1, 3))


def _mixture_runs() -> Iterator[Run]:
    pretrain, steady = _stable_runs()
    yield from (pretrain, steady, *_unstable(pretrain, {Fault.ROUTER: 1}))
    yield from _unstable(steady, {Fault.ROUTER: 5, Fault.EXPERTS: 5000, Fault.EVERYTHING: 200})


def _pretrained_runs(learning_rate: float) -> Iterator[Run]:
    prose = Run("prose", (4, 8, 12), learning_rate, 2, schedule="constant")
    lora = replace(prose, name="lora-prose", lora=True, learning_rate=1e-3, saves=(4, 8))
    math = _domain_tune(replace(prose, saves=(12,)), "math")
    lora_math = _domain_tune(replace(lora, saves=(12,)), "math")
    tokens = _with_tokens(replace(prose, saves=(3, 6)))
    # Whole embedding matrices train here too, and LoRA's usual rate wrecks them.
    lora_tokens = _with_tokens(replace(lora, saves=(3, 6), learning_rate=learning_rate))
    yield from (prose, lora, math, lora_math, tokens, lora_tokens)

    in_a_tune = {
        Fault.BLOW_UP: (8, 40),
        Fault.SQUEEZE: (30,),
        Fault.DECAY: (0.05, 0.25),
        Fault.SHUFFLED: (0.3, 1),
        Fault.REPEATED: (1,),
    }
    for fault, strengths in in_a_tune.items():
        yield from (prose.branch(8, (12,), fault, strength) for strength in strengths)
    yield lora.branch(8, (12,), Fault.BLOW_UP, 20)
    yield replace(prose, learning_rate=4 * learning_rate).spoiled(Fault.OVERFIT, 6)
    yield math.spoiled(Fault.FORGETTING, 4)
    yield from (replace(run, saves=(4,)).spoiled(Fault.STARVED, 30) for run in (math, lora_math))
    yield from (lora_tokens.spoiled(Fault.FROZEN_TOKENS), tokens.spoiled(Fault.UNSEEN_TOKENS))


_PRETRAINED = {"EleutherAI/pythia-70m": 1e-5, "distilbert/distilgpt2": 5e-5}
_FROM_SCRATCH = {
    "tiny": (_tiny_runs, {}),
    "deep": (_deep_runs, {"layers": 4}),
    "mixture": (_mixture_runs, {"layers": 3, "experts": 8}),
}


def lineage(name: str) -> Lineage:
    """Such as ``tiny-0``, or ``pythia-70m-10``: a model and a seed."""
    model, _, seed = name.rpartition("-")
    repo = next((each for each in _PRETRAINED if each.endswith(f"/{model}")), None)
    runs, shape = (
        (lambda: _pretrained_runs(_PRETRAINED[repo]), {}) if repo else _FROM_SCRATCH[model]
    )
    return Lineage(name, int(seed), tuple(runs()), repo, shape)


TUNING = ("tiny-0", "tiny-1", "deep-0", "mixture-0", "pythia-70m-0")
"""The lineages that thresholds are chosen on."""
HELD_OUT = (
    *("tiny-20", "tiny-21", "deep-22", "deep-23", "deep-24", "mixture-25", "mixture-26"),
    "pythia-70m-27",
)

PUBLIC_MODELS = (
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
)
