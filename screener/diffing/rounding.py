"""How far storing a matrix in a given type may move it."""

import re

CAST = 0.004
"""bfloat16 moves a matrix by 0.17%, and a merge in it rounds twice."""

# These give a whole row, or a long stretch of one, a single scale.
_COARSE = {
    **dict.fromkeys(("int8", "gptq8", "fp8_e4m3", "mxfp8"), 0.05),
    **dict.fromkeys(("int4", "gptq4", "awq4", "nf4", "fp4"), 0.3),
    "fp8_e5m2": 0.1,
}
_BITS = re.compile(r"(?:[IT]?Q|affine|(?:MX|NV)FP)(\d)", re.IGNORECASE)
# In a block of 32, the largest value is at most √32 times the typical one. Rounding to 2^bits even
# steps then errs by at most 3.3 / 2^bits of it. Real matrices give a third to a half of that.
_AT_WORST = 3.3


def allowance(dtype: str) -> float:
    """The most relative change that rounding to this type explains. It is 0 for plain floats."""
    bits = _BITS.match(dtype)
    return _COARSE.get(dtype) or (_AT_WORST / 2 ** int(bits[1]) if bits else 0)
