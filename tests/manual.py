"""Read the manual's examples, and compare the output that a page shows with what they print."""

import decimal
import math
import re

# A block of Python, and the block of text that directly follows it, if there is one.
_EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
_NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")
# Rounding can decide whether the optimiser takes one more step.
_STEPS = re.compile(r"\d+ steps?\b")
# Summaries print six digits or more, and an optimiser's stopping point can move the last few.
_RELATIVE_TOLERANCE = 1e-3


def examples(page):
    """The code of each example on a page, and the output that is shown for it, which may be empty."""
    return _EXAMPLE.findall(page)


def agree(shown, printed):
    """Whether two outputs have the same words, apart from spacing, and the same numbers, apart from rounding."""
    (shown_words, shown_numbers), (printed_words, printed_numbers) = _split(shown), _split(printed)
    return shown_words == printed_words and all(map(_are_close, shown_numbers, printed_numbers))


def _split(output):
    """The text between the numbers, without its spaces, and the numbers as they are written."""
    pieces = _NUMBER.split(_STEPS.sub("steps", output))
    return ["".join(piece.split()) for piece in pieces[::2]], pieces[1::2]


def _are_close(shown, printed):
    """Counts must be equal. Other numbers may differ by one in their last digit, or by the relative tolerance."""
    if shown.isdigit() and printed.isdigit():
        return shown == printed
    # NumPy and the summaries drop trailing zeros, so the longer of the two shows how many digits were kept.
    last_digit = min(decimal.Decimal(number).as_tuple().exponent for number in (shown, printed))
    slack = 1.5 * 10.0**last_digit if last_digit else 0.0
    return math.isclose(float(shown), float(printed), rel_tol=_RELATIVE_TOLERANCE, abs_tol=slack)
