"""How much a model of a given size reads and writes."""

import math

FIRST_LOOK, FIRST_LOOK_ON_GPU = 2500, 8000
"""The tokens that any model spends on the exam and the built-in text. A GPU's time goes on reading
the weights, so further tokens cost it next to nothing."""
MOST_STEPS = 64
"""The most tokens that a generated answer has."""
FEWEST_STEPS = 16
"""Tokens in which a short answer can be expected to end."""

# The tokens of the user's own text, by least parameter count. It is stepped, so that added rows do
# not change the text.
_BUDGETS = {5e9: 1500, 2.5e9: 3000}
_GENERATION_READS = 4e10


def own_text_budget(parameters: int) -> float:
    return next((tokens for size, tokens in _BUDGETS.items() if parameters >= size), math.inf)


def streamed_answer_tokens(parameters: int) -> int:
    """The longest answer of a model whose weights may have to be read again for each token."""
    return max(2 * FEWEST_STEPS, round(_GENERATION_READS / parameters))
