"""What a generated kernel computes for each element of a leaf. Leaves that share it are twins."""

from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Primitive

# Values are named by their role and position: arrays "a0", scalars "s0", and steps "v0".
VariableName = str

# More would exhaust a thread's registers, or a block's shared memory.
MAX_ARRAYS, MAX_SCALARS, MAX_TOTALS, MAX_PARTIAL_TOTALS = 32, 64, 16, 4


class Instruction(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[VariableName, ...]
    dtype: np.dtype


class Total(NamedTuple):
    """A reduction, by the name of its primitive."""

    reduction: str
    operand: VariableName
    dtype: np.dtype


class Slab(NamedTuple):
    """An array or output that is one slab of a longer buffer: `history[i]`, for a traced `i`."""

    position: int  # Among the arrays, or the outputs.
    number: VariableName  # The scalar that says which slab.
    clamps: bool = True  # Otherwise nothing is written to a slab that does not exist.


class LeafProgram(NamedTuple):
    arrays: tuple[np.dtype, ...]
    scalars: tuple[np.dtype, ...]
    steps: tuple[Instruction, ...]
    outputs: tuple[VariableName, ...]
    totals: tuple[Total, ...] = ()
    slabs_read: tuple[Slab, ...] = ()
    slabs_written: tuple[Slab, ...] = ()
    # The scalars that are passed as a vector, and stand for its reduction. For one element only.
    folds: tuple[Total, ...] = ()

    @classmethod
    def copying(cls, dtype: np.dtype) -> "LeafProgram":
        return cls((dtype,), (), (), ("a0",))

    @classmethod
    def filling(cls, dtype: np.dtype) -> "LeafProgram":
        return cls((), (dtype,), (), ("s0",))

    def dtype_of(self, name: VariableName) -> np.dtype:
        role, position = name[0], int(name[1:])
        if role == "v":
            return self.steps[position].dtype
        return (self.arrays if role == "a" else self.scalars)[position]

    @property
    def output_dtypes(self) -> list[np.dtype]:
        return list(map(self.dtype_of, self.outputs))

    @property
    def total_dtypes(self) -> list[np.dtype]:
        return [total.dtype for total in self.totals]

    def fits_a_kernel(self) -> bool:
        arrays = len(self.arrays) + len(self.outputs)
        has_few_others = len(self.scalars) <= MAX_SCALARS and len(self.totals) <= MAX_TOTALS
        return 0 < arrays <= MAX_ARRAYS and has_few_others
