"""Prints jax_cwise/_compiler/llvm/coefficients.py. It needs mpmath, and its output needs ruff.

With `w = -log(1 - x**2)`, the quotient `erfinv(x) / x` is smooth in `w` near 0, and in `sqrt(w)`
further out (Giles, 2011). Each piece is a Chebyshev fit of the least degree that is exact enough.
"""

import itertools

import mpmath

HEADER = '''"""Polynomials for `erf_inv`, which tools/fit_erf_inv.py has fitted."""

# For each size of float, the pieces: the least `w`, the centre of the variable, and the
# coefficients from the constant term up. The variable is `w` in the first piece, then `sqrt(w)`.
'''
# For each size of float, the ends of the pieces, and the error that a fit may have.
PIECES = {4: ((0, 6.25, 16), 2e-8), 8: ((0, 6.25, 16, 36.125), 4e-17)}


def quotient(w: mpmath.mpf) -> mpmath.mpf:
    x = mpmath.sqrt(-mpmath.expm1(-w))
    return mpmath.erfinv(x) / x if x else mpmath.sqrt(mpmath.pi) / 2


def fit(low: float, high: float, tolerance: float) -> tuple[float, float, list[float]]:
    power = 2 if low else 1
    start, end = (mpmath.root(w, power) for w in (low, high))
    centre = round(float(start + end) * 4) / 8
    for terms in itertools.count(5):
        interval = [start - centre, end - centre]
        found, error = mpmath.chebyfit(
            lambda t: quotient((t + centre) ** power), interval, terms, error=True, asc=True
        )
        if error < tolerance:
            break
    return low, centre, list(map(float, found))


if __name__ == "__main__":
    mpmath.mp.dps = 50
    table = {
        size: [fit(low, high, tolerance) for low, high in itertools.pairwise(ends)]
        for size, (ends, tolerance) in PIECES.items()
    }
    print(f"{HEADER}ERF_INV = {table}")
