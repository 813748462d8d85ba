"""Chooses how far ahead each counted loop loads its streams. Its body is unrolled as many times.

With few rows, nothing else could hide the memory's latency. The distance depends on the free
registers, the length of the body and the number of threads.
"""

from jax_cwise._compiler.cuda import prices
from jax_cwise._compiler.kernel import language, liveness
from jax_cwise._compiler.kernel.language import Block, Load, Prefetch, Program, Repeat, Scalar

_MOST_DEPTH, _MOST_DEPTH_OF_AN_INNER_LOOP = 32, 4
_LEAST_DEPTH = 4  # With less, a light body would spend much of its time on counting.
_SPARE_REGISTERS = 24
_INSTRUCTIONS_THAT_HIDE_A_LOAD = 768
_BYTES_IN_FLIGHT = 4_000_000  # What the memory delivers while one load waits.
_BYTES_OF_THE_L2_CACHE = 50_000_000


def prefetch_streams(program: Program) -> Program:
    def marked(block: Block, most_depth: int = _MOST_DEPTH_OF_AN_INNER_LOOP) -> Block:
        return [
            x._replace(prefetch=_prefetch_for(x, x.counter, program.threads, most_depth))
            if isinstance(x, Repeat) and x.counter
            else x
            for x in (language.map_blocks(statement, marked) for statement in block)
        ]

    return program._replace(body=marked(program.body, _MOST_DEPTH))


def _prefetch_for(loop: Repeat, counter: Scalar, threads: int, most_depth: int) -> Prefetch:
    changing = {x for statement in loop.body for x in language.results_of(statement)}
    changing.update(variable.current for variable in loop.variables)
    loads = [
        x
        for x in loop.body
        if isinstance(x, Load) and x.memory.space is language.Space.OPERAND
        if x.memory.contents is None
        if counter in x.offset.indices and changing.isdisjoint(x.offset.indices)
    ]
    # The items in use and the items in flight both take registers.
    free = max(prices.REGISTERS - _SPARE_REGISTERS - prices.registers_for(loop.body), 0)
    room = free // 2 // max(liveness.words_in(x.result for x in loads), 1)
    bytes_per_iteration = threads * sum(x.result.dtype.itemsize for x in loads)
    within = list(language.walk(loop.body))
    limits = [
        1 if any(isinstance(x, Repeat) for x in within) else most_depth,
        counter.bound,
        room,
        _INSTRUCTIONS_THAT_HIDE_A_LOAD // max(sum(map(prices.size_of, within)), 1),
        max(_BYTES_IN_FLIGHT // bytes_per_iteration if loads else 0, _LEAST_DEPTH),
    ]
    most = max(min(limits), 1)
    # Iterations that are left over would be compiled once more.
    depth = next((n for n in range(most, most * 3 // 4, -1) if counter.bound % n == 0), most)

    # Only a light body that moves much, in too few threads to keep the memory busy, waits for it.
    is_short_of_registers = most >= min(room, _MOST_DEPTH) > 0
    starves = is_short_of_registers and depth * bytes_per_iteration < 2 * _BYTES_IN_FLIGHT
    misses_the_cache = counter.bound * bytes_per_iteration > _BYTES_OF_THE_L2_CACHE / 2
    return Prefetch(loads if room else [], depth, depth if starves and misses_the_cache else 0)
