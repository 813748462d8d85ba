"""Dead code elimination: drops the statements, variables and arrays that no result needs."""

import collections
from collections.abc import Set

from jax_cwise._compiler.ir.graph import reachable
from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.language import Block, Memory, Program, Scalar, Statement


def remove_dead_code(program: Program) -> Program:
    roots: list[Scalar | Memory] = [*program.results]
    sources: dict[Scalar | Memory, list[Scalar | Memory]] = collections.defaultdict(list)
    for statement in language.walk(program.body):
        match statement:
            case language.ExitUnless(predicate):
                roots.append(predicate)
            case language.Store(_, memory):
                sources[memory] += language.reads_of(statement)
            case language.Load(result, memory, offset):
                sources[result] = [memory, *offset.indices]
            case language.Compute(result, _, operands):
                sources[result] = [*operands]
            case language.Repeat(variables):
                for first, current, following, last in variables:
                    sources[current], sources[last] = [first, following], [current]
            case language.Switch(results, number, cases):
                roots.append(number)
                for position, result in enumerate(results):
                    sources[result] = [case.results[position] for case in cases]
    return program._replace(body=_only(set(reachable(roots, sources.__getitem__)), program.body))


def _only(live: Set[Scalar | Memory], block: Block) -> Block:
    def trimmed(statement: Statement) -> Statement:
        if isinstance(statement, language.Repeat):
            variables = [x for x in statement.variables if x.current in live]
            statement = statement._replace(variables=variables)
        elif isinstance(statement, language.Switch):
            kept = [i for i, x in enumerate(statement.results) if x in live]
            cases = [x._replace(results=[x.results[i] for i in kept]) for x in statement.cases]
            statement = language.Switch(
                [statement.results[i] for i in kept], statement.number, cases
            )
        return language.map_blocks(statement, lambda inner: _only(live, inner))

    def is_live(statement: Statement) -> bool:
        if isinstance(statement, language.Store | language.Declare):
            return statement.memory in live
        if isinstance(statement, language.Compute | language.Load):
            return statement.result in live
        return True

    return [trimmed(x) for x in block if is_live(x)]
