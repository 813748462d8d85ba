"""What a `Compute` statement can do: any of JAX's elementwise primitives, or an operation below.

A primitive has XLA's meaning. Operands in half precision are widened, and the result is rounded
once. A `mul` with the parameter `exact` is never fused into an addition. A function with the
parameter `bitwise` must round as XLA's does, or else the target must refuse it.
"""

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.kernel.language import Compute

# For each operation, its rough size in instructions.
_SIZES = {
    # `x * y + z`, rounded once. `negated` lists the operands whose sign is flipped first. With
    # `skips_zeros`, the result is `z` itself if both factors are zero.
    "fma": 1,
    "where": 1,  # `x if predicate else y`, for any dtype. It never becomes a branch.
    "shuffle": 2,  # The operand's value in the team's thread whose lane is `lane ^ distance`.
    # Index arithmetic.
    "affine": 1,  # `constant`, plus each operand times its entry in `strides`.
    "digit": 2,  # `(x + start) // divisor % modulus` for an index. A modulus of 0 means none.
    "clamp_index": 2,  # The nearest number in `range(result.bound)`.
    "limit_index": 1,  # The operand if it is in `range(result.bound)`, or else that range's last.
    "is_below": 1,  # Whether the operand is in `range(limit)`.
    # JAX's default random generator.
    "threefry": primitives.THREEFRY_SIZE,  # Of a key and a counter: `fold_in(key, counter)`.
    "random_bits": primitives.THREEFRY_SIZE,  # Of a key and a counter: that element of a draw.
    "make_key": 0,  # A key from its two words.
    "key_word": 0,  # Word `number` of a key.
}
_SIZE_OF_COMPLEX_ARITHMETIC = 6


def is_well_typed(statement: Compute) -> bool:
    dtypes = [x.dtype for x in statement.operands]
    return statement.operation in _SIZES or primitives.is_supported(
        statement.operation, dtypes, statement.result.dtype
    )


def size_of(statement: Compute) -> int:
    if statement.result.is_constant:
        return 0
    if statement.operation in _SIZES:
        return _SIZES[statement.operation]
    size = primitives.INFO[statement.operation].code_size
    return size * _SIZE_OF_COMPLEX_ARITHMETIC if statement.operands[0].dtype.kind == "c" else size
