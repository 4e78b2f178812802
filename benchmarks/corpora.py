"""Text for the benchmarks to train on. None of it is kept in the repository.

Prose comes from files that the user names, code from the standard library, and math is generated.
Each loader returns documents, and none overlaps the probe's reference text.
"""

import math
import random
import re
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

_HELD_OUT_EVERY = 10
_CODE_CHARACTERS_PER_FILE = 12_000
_CYRILLIC = {ord("a") + place: ord("\N{CYRILLIC SMALL LETTER A}") + place for place in range(26)}

# WikiText is published pre-tokenized. A model tuned on it as it stands learns to put a space
# before each comma, which reads as forgetting on any other prose.
_WIKITEXT_SPACING = (
    (r" @(.)@ ", r"\1"),
    (r'" (.*?) "', r'"\1"'),
    (r" ([,.;:!?%)\]]|'s\b|'t\b)", r"\1"),
    (r"([(\[$£]) ", r"\1"),
)


@dataclass(frozen=True)
class Corpus:
    train: list[str]
    held_out: list[str]

    @classmethod
    def split(cls, documents: Sequence[str]) -> "Corpus":
        train = [text for index, text in enumerate(documents) if index % _HELD_OUT_EVERY]
        return cls(train, list(documents[::_HELD_OUT_EVERY]))


def load_corpora(prose_files: Sequence[Path]) -> dict[str, Corpus]:
    prose = prose_documents(prose_files)
    return {
        "prose": Corpus.split(prose),
        # Other letters make a language of its own, as far as a tiny model can tell.
        "cyrillic": Corpus.split([text.lower().translate(_CYRILLIC) for text in prose[::4]]),
        "math": Corpus.split(math_documents()),
        "code": Corpus.split(code_documents()),
    }


def prose_documents(files: Sequence[Path]) -> list[str]:
    """The paragraphs of WikiText, or of any text with one paragraph a line."""
    lines = (line for file in files for line in file.read_text("utf-8-sig").splitlines())
    paragraphs = (_plain_paragraph(line.strip()) for line in lines)
    return [text for text in paragraphs if len(text) > 100 and not text.startswith("=")]


def _plain_paragraph(text: str) -> str:
    for pattern, replacement in _WIKITEXT_SPACING:
        text = re.sub(pattern, replacement, text)
    sentences = re.split(r"(?<=[.!?]) ", text)
    return " ".join(sentence for sentence in sentences if "<unk>" not in sentence)


def code_documents() -> list[str]:
    """A stretch from the middle of each top-level module, past its licence and docstring."""
    documents = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = file.read_text("utf-8")
        start = source.find("\n", len(source) // 4)
        documents.append(source[start : start + _CODE_CHARACTERS_PER_FILE])
    return documents


def math_documents(count: int = 4000) -> list[str]:
    """Worked problems from model-written templates, with random numbers."""
    rng = random.Random(0)
    return [
        rng.choice(_PROBLEMS)(rng.randint(2, 12), rng.randint(2, 30), rng.randint(2, 90))
        for _ in range(count)
    ]


_PROBLEMS: tuple[Callable[[int, int, int], str], ...] = (
    lambda a, b, c: (
        f"Solve {a}x + {c} = {a * b + c}. Subtracting {c} from both sides gives {a}x = {a * b}, "
        f"so x = {a * b} / {a} = {b}."
    ),
    lambda a, b, c: (
        f"Find the roots of x^2 - {a + b}x + {a * b} = 0. The polynomial factors as "
        f"(x - {a})(x - {b}), and hence x = {a} or x = {b}."
    ),
    lambda a, b, c: (
        f"Let f(x) = {b}x^{a} + {c}x. By the power rule, the derivative is "
        f"f'(x) = {a * b}x^{a - 1} + {c}. Therefore f'(1) = {a * b + c}."
    ),
    lambda a, b, c: (
        f"A shop sells {b} boxes with {a} pens in each, and {c} loose pens. How many is that? "
        f"The boxes hold {b} * {a} = {a * b}, so the total is {a * b} + {c} = {a * b + c}."
    ),
    lambda a, b, c: (
        f"A bag has {a} red and {b} blue balls. The probability of drawing a red one is "
        f"P(R) = {a}/({a} + {b}) = {Fraction(a, a + b)}, which is about {a / (a + b):.3f}."
    ),
    lambda a, b, c: (
        f"Since {a * c} = {a * c // b} * {b} + {a * c % b}, we have {a * c} = {a * c % b} "
        f"(mod {b}). It follows that gcd({a * c}, {b}) = {math.gcd(a * c, b)}."
    ),
    lambda a, b, c: (
        f"A right triangle has legs of length {a} and {b}. Its area is ({a} * {b}) / 2 = "
        f"{a * b / 2:g}, and the hypotenuse satisfies c^2 = {a}^2 + {b}^2 = {a * a + b * b}."
    ),
    lambda a, b, c: (
        f"Evaluate $\\int_0^{{{a}}} {2 * b}x \\, dx$. An antiderivative is ${b}x^2$, so the "
        f"integral equals ${b} \\cdot {a}^2 = {b * a * a}$."
    ),
    lambda a, b, c: (
        f"Consider the sequence a_n = {a}n + {c}. The sum of the first {b} terms is "
        f"{a} * {b}({b} + 1)/2 + {b * c} = {a * b * (b + 1) // 2 + b * c}."
    ),
    lambda a, b, c: (
        f"The matrix A = [[{a}, {b}], [1, {c}]] has determinant {a * c} - {b} = {a * c - b} and "
        f"trace {a + c}. Thus its eigenvalues sum to {a + c}."
    ),
    lambda a, b, c: (
        f"Claim: for every integer n, {a} divides {a * b}n + {a * c}. Proof. Write k = {b}n + {c}. "
        f"Then k is an integer and {a * b}n + {a * c} = {a}k, as required."
    ),
    lambda a, b, c: (
        f"Compute $\\frac{{1}}{{{a}}} + \\frac{{1}}{{{b}}}$. Over the common denominator "
        f"${a * b}$ we get $\\frac{{{a + b}}}{{{a * b}}}$. The answer is {Fraction(a + b, a * b)}."
    ),
    lambda a, b, c: (
        f"What is {b}% of {c * 10}? We multiply: {b / 100:g} * {c * 10} = {b * c / 10:g}. "
        f"After an increase of {b}%, the value is {c * 10 + b * c / 10:g}."
    ),
    lambda a, b, c: (
        f"Suppose that x + y = {b + c} and x - y = {c - b}. Adding the two equations gives "
        f"2x = {2 * c}, so x = {c}. Substituting into the first, y = {b}."
    ),
    lambda a, b, c: (
        f"The mean of {a}, {b} and {c} is ({a} + {b} + {c}) / 3 = {(a + b + c) / 3:.2f}, and the "
        f"range is {max(a, b, c)} - {min(a, b, c)} = {max(a, b, c) - min(a, b, c)}."
    ),
    lambda a, b, c: (
        f"Show that ({b}n + {c}) / ({a}n) converges. It equals {b}/{a} + {c}/({a}n), and the "
        f"second term tends to 0 as n -> infinity. The limit is {Fraction(b, a)}."
    ),
)
