"""Names a program's values in the order of their first use, so that twins get equal programs."""

from collections.abc import Callable, Hashable, Iterable

from jax_cwise._compiler.ir.graph import Value, identity_of, literal
from jax_cwise._compiler.leaves.codegen.program import Instruction, LeafProgram, VariableName
from jax_cwise._compiler.leaves.work import Read, Work


class ProgramWriter:
    """Writes a program, in which any value that no step computes is a scalar or an array operand.

    Each use of a literal is a separate scalar, unless `merges_literals` is set. That is only for
    programs with too many scalars, since a leaf whose literals happen to be equal is then no twin
    of the others.
    """

    def __init__(self, is_scalar: Callable[[Value], bool], merges_literals: bool) -> None:
        self.arrays: list[Read] = []
        self.scalars: list[Value] = []
        self._is_scalar = is_scalar
        self._merges_literals = merges_literals
        self._literals: dict[Hashable, Value] = {}
        self._steps: list[Instruction] = []
        self._names: dict[Read, VariableName] = {}

    def name(self, read: Read) -> VariableName:
        if self._merges_literals and literal(read.source) is not None:
            read = Read(self._literals.setdefault(identity_of(read.source), read.source))
        if read in self._names:
            return self._names[read]
        if self._is_scalar(read.source):
            self._names[read] = f"s{len(self.scalars)}"
            self.scalars.append(read.source)
        else:
            self._names[read] = f"a{len(self.arrays)}"
            self.arrays.append(read)
        return self._names[read]

    def step(self, node: Work, operands: Iterable[VariableName]) -> VariableName:
        """Applies the node's primitive."""
        params, dtype = tuple(node.eqn.params.items()), node.outputs[0].aval.dtype
        self._steps.append(Instruction(node.eqn.primitive, params, tuple(operands), dtype))
        return f"v{len(self._steps) - 1}"

    def define(self, value: Value, name: VariableName) -> None:
        self._names[Read(value)] = name

    def program(self, outputs: Iterable[Read]) -> LeafProgram:
        names = tuple(map(self.name, outputs))
        arrays = tuple(read.source.aval.dtype for read in self.arrays)
        scalars = tuple(x.aval.dtype for x in self.scalars)
        return LeafProgram(arrays, scalars, tuple(self._steps), names)
