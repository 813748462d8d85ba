"""Turns a while loop over a few stages into a counted loop, in which all lanes are at one stage.

In a Runge-Kutta step, some rows skip the first stage. With a counter for each lane, every access to
the tableau and the slopes would be a gather. Now a lane just waits until its stage comes.
"""

from jax_cwise._compiler.kernel import counters, language
from jax_cwise._compiler.kernel.language import BOOL, Case, Compute, Program, Repeat, Scalar

_MOST_STAGES = 16


def align_stages(program: Program) -> Program:
    definitions = counters.definitions_in(program)

    def aligned(statement: language.Statement) -> language.Statement:
        statement = language.map_blocks(statement, lambda block: list(map(aligned, block)))
        if isinstance(statement, Repeat):
            for variable, limit in counters.counters_of(statement, definitions):
                if limit <= _MOST_STAGES and variable.first.literal is None:
                    return _counted(statement, variable, limit)
        return statement

    return program._replace(body=list(map(aligned, program.body)))


def _counted(loop: Repeat, stage: language.Variable, limit: int) -> Repeat:
    end, exit_ = next(x for x in enumerate(loop.body) if isinstance(x[1], language.ExitUnless))
    counter, awaited = Scalar(language.POSITION, bound=limit), Scalar(stage.current.dtype)
    is_due, runs, nexts = Scalar(BOOL), Scalar(BOOL), [x.next for x in loop.variables]
    variables = [
        x._replace(current=awaited if x is stage else x.current, next=Scalar(x.next.dtype))
        for x in loop.variables
    ]
    cases = [Case([], [x.current for x in variables]), Case(loop.body[end + 1 :], nexts)]
    body = [
        Compute(stage.current, "convert_element_type", [counter]),
        *loop.body[:end],
        Compute(is_due, "eq", [awaited, stage.current]),
        Compute(runs, "and", [is_due, *language.reads_of(exit_)]),
        language.Switch([x.next for x in variables], runs, cases),
    ]
    return Repeat(variables, body, counter)
