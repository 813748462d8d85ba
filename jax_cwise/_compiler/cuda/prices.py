"""How long a loop's kernel takes on an H100, in microseconds."""

import math

import numpy as np

from jax_cwise._compiler.kernel import language, liveness, operations
from jax_cwise._compiler.kernel.language import Block, Compute, Load, Memory, Program, Space, Store
from jax_cwise._compiler.kernel.target import Workload, total_of
from jax_cwise._core import cost

WARP = 32
_PROCESSORS, _LANES_OF_A_PROCESSOR, _REGISTERS_OF_A_BLOCK = 132, 128, 65_536
LANES = _PROCESSORS * _LANES_OF_A_PROCESSOR  # Each starts one instruction in every cycle.
REGISTERS = 255  # Of one thread.
LATENCY = 3  # The cycles for an instruction, when no other warp hides the wait for its result.
BYTES_OF_A_SECTOR = 32
_CYCLES_PER_MICROSECOND = 1750
_RESIDENT_THREADS = 132 * 512  # At once, if each has many registers.
_REGISTERS_FOR_ADDRESSES = 12
_SLOWDOWN_BY_SPILLS = 3
_MARGIN_FOR_A_TEAM = 1.3  # The estimate for a lone thread is the surer one.
_LARGEST_QUICK_TEAM = 256  # A larger one waits longer at each barrier.
_CYCLES_OF_A_SHUFFLE, _CYCLES_OF_AN_EXCHANGE = 28, 50
_CYCLES_OF_A_CLUSTERS_BARRIER = 900
_BYTES_PER_CYCLE_OF_A_PROCESSOR = 40  # From the L2 cache.
_CYCLES_OF_A_LOAD = 14  # For a weight, among others that are in flight.
# Lone threads all load the same weight. A team may touch 32 cache lines, at four loads each.
_INSTRUCTIONS_OF_A_LOAD, _INSTRUCTIONS_OF_A_TEAMS_LOAD = 2, 48
_BYTES_OF_THE_L1_CACHE, _BYTES_OF_A_CACHE_LINE = 128 * 1024, 128
_MOST_ELEMENTS_IN_REGISTERS = 48


def stays_in_registers(memory: Memory) -> bool:
    """Returns whether a local array is indexed by comparing the index with each position."""
    return memory.space is Space.LOCAL and memory.size <= _MOST_ELEMENTS_IN_REGISTERS


def registers_of_a_thread(team_size: int) -> int:
    return min(REGISTERS, _REGISTERS_OF_A_BLOCK // team_size)


def registers_for(body: Block) -> int:
    return _REGISTERS_FOR_ADDRESSES + liveness.most_live_words(body)


def size_of(statement: language.Statement) -> int:
    """Returns the statement's rough size in instructions, without that of its blocks."""
    if isinstance(statement, Compute):
        return operations.size_of(statement)
    if not isinstance(statement, Load | Store):
        return 0
    if stays_in_registers(statement.memory):
        positions = math.prod(x.bound for x in statement.offset.indices)
        return min(positions, statement.memory.size) if statement.offset.terms else 0
    return 2


def time_of_instructions(count: float, threads: int) -> float:
    return count * max(LATENCY, threads / LANES) / _CYCLES_PER_MICROSECOND


def time_before_lowering(work: Workload, rows: int, team_size: int, spills: bool) -> float:
    threads, is_a_team = rows * team_size, team_size > 1
    exchange = _CYCLES_OF_AN_EXCHANGE * (1 if team_size <= WARP else 2)
    waits = work.shuffles * _CYCLES_OF_A_SHUFFLE + work.exchanges * exchange
    alone = work.issue_slots + waits + work.weight_loads * _CYCLES_OF_A_LOAD
    load = _INSTRUCTIONS_OF_A_TEAMS_LOAD if is_a_team else _INSTRUCTIONS_OF_A_LOAD
    instructions = work.instructions + work.weight_loads * load
    cycles = max(alone * _waves(threads), instructions * _crowding(rows, team_size))
    cycles *= (_SLOWDOWN_BY_SPILLS if spills else 1) * (_MARGIN_FOR_A_TEAM if is_a_team else 1)
    if not work.wide_arrays:  # Otherwise, more threads hide more of the waits for memory.
        cycles *= max(team_size / _LARGEST_QUICK_TEAM, 1) ** 0.5
    return max(cycles / _CYCLES_PER_MICROSECOND, work.bytes / cost.BYTES_PER_MICROSECOND)


def time_after_lowering(program: Program) -> float:
    threads, body = program.threads, program.body
    pressure = max(registers_for(body) / registers_of_a_thread(program.team_size), 1)
    crowding = _crowding(math.prod(program.grid), program.team_size)
    time = total_of(size_of, body) * max(LATENCY, crowding) / _CYCLES_PER_MICROSECOND
    time *= min(pressure**2, _SLOWDOWN_BY_SPILLS)
    time += total_of(_cycles_of_waiting, body) * _waves(threads) / _CYCLES_PER_MICROSECOND
    moved = total_of(lambda x: _bytes_moved_by(x, program.team_size), body) * threads
    return cost.OUR_LAUNCH + max(time, moved / cost.BYTES_PER_MICROSECOND)


def cycles_in_a_lone_block(statement: language.Statement, team_size: int) -> float:
    """Returns a statement's time, if its team has a processor to itself."""
    if isinstance(statement, Load) and statement.memory.space in (Space.OPERAND, Space.SCRATCH):
        return team_size * statement.memory.dtype.itemsize / _BYTES_PER_CYCLE_OF_A_PROCESSOR
    issuing = size_of(statement) * max(LATENCY, _crowding(1, team_size))
    return issuing + _cycles_of_waiting(statement)


def transactions_for(memory: Memory, offsets: np.ndarray) -> float:
    """A warp reads one cache line at a time, or one word from each bank of shared memory."""
    words = np.unique(offsets * memory.dtype.itemsize // 4)
    if memory.space is Space.SHARED:
        return int(np.bincount(words % WARP).max())
    return len(np.unique(words // (_BYTES_OF_A_CACHE_LINE // 4)))


def _crowding(rows: int, team_size: int) -> float:
    """Returns the threads that share a lane. A team cannot spread over several processors."""
    return max(rows * team_size / LANES, team_size / _LANES_OF_A_PROCESSOR)


def _waves(threads: int) -> float:
    """Returns how many turns the threads take on the GPU. Only those of one turn hide a wait."""
    return max(threads / _RESIDENT_THREADS, 1)


def _cycles_of_waiting(statement: language.Statement) -> float:
    """About half of each wait overlaps with others."""
    if isinstance(statement, Compute):
        return _CYCLES_OF_A_SHUFFLE / 2 * (statement.operation == "shuffle")
    if not isinstance(statement, language.Barrier):
        return 0
    if statement.across_the_cluster:
        return _CYCLES_OF_A_CLUSTERS_BARRIER
    return _CYCLES_OF_AN_EXCHANGE / 2


def _bytes_moved_by(statement: language.Statement, team_size: int) -> float:
    """The cache merges the loads of threads that are not side by side, but not their stores."""
    if not isinstance(statement, Load | Store) or not statement.offset.terms:
        return 0
    memory, size = statement.memory, statement.memory.dtype.itemsize
    if memory.space in (Space.LOCAL, Space.SHARED):
        return 0 if memory.space is Space.SHARED or stays_in_registers(memory) else size
    elements = math.prod(x.bound for x in statement.offset.indices if x.dtype == language.LANE)
    threads_per_element = max(team_size / elements, 1)
    if isinstance(statement, Load):
        return 0 if memory.bytes <= _BYTES_OF_THE_L1_CACHE else size / threads_per_element
    spacing = min(abs(stride) for _, stride in statement.offset.terms)
    return min(size * spacing, BYTES_OF_A_SECTOR) / threads_per_element
