// How the elementwise ops walk their leaves.
#pragma once

#include "chunks.cuh"
#include "map.cuh"
#include "operand.cuh"
#include "table.h"
#include "vector.cuh"

namespace cwise {

// A block's share of an op's result, whose type is Out.
template <class Leaf, class Out, int Threads>
struct ResultChunk
    : Chunk<Threads, kVectorBytes / sizeof(Out), kChunkBytes / (Threads * kVectorBytes)> {
  const Leaf& leaf;

  template <class Table>
  __device__ ResultChunk(const Table& table, Location at)
      : ResultChunk::Chunk(table.leaves[at.leaf].result.size, at.chunk),
        leaf(table.leaves[at.leaf]) {}

  __device__ Out* out() const { return static_cast<Out*>(leaf.result.data) + this->begin; }
};

// An op is gated if its first operand can choose another one to be the result as
// it stands. Op::Chosen(gate) is that operand's position, or 0 for none. A chunk
// needs no work if its gates all choose an operand that has the result's buffer.
template <class Op, class Gate, class Work>
__device__ bool MayChange(const Work& chunk) {
  constexpr int kMostGates = 32;  // With more, looking costs what it could save.
  const Operand& gate = chunk.leaf.operands[0];
  Cursor cursor(gate, chunk.begin);
  Index covered = cursor.repeats_left;
#pragma unroll 1
  for (int seen = 0; seen < kMostGates; ++seen, covered += gate.repeat) {
    const int chosen = Op::Chosen(static_cast<const Gate*>(gate.data)[cursor.element]);
    if (chosen == 0 || chunk.leaf.operands[chosen].data != chunk.leaf.result.data) return true;
    if (covered >= chunk.length) return false;
    cursor.element = NextElement(gate, cursor.element);
  }
  return true;
}

// Calls run(chunk) for this block's chunks of a gated op, but for those that need
// no work. A block's chunks are adjacent: the table is in constant memory, which
// is slow when the threads of a warp read different leaves.
template <class Op, class Gate, class Work, class Table, class Run>
__device__ void ForEachGatedChunk(const Table& table, Run run) {
  const unsigned first = blockIdx.x * max(table.group, 1);
  const Location start = Locate(table, first);
  unsigned pending = 1;
  if (table.group != 0) {
    const unsigned lane = threadIdx.x % kWarpSize;
    const bool looks = lane < table.group && first + lane < table.chunks;
    pending =
        __ballot_sync(~0u, looks && MayChange<Op, Gate>(Work(table, Advance(table, start, lane))));
  }
  for (; pending != 0; pending &= pending - 1) {
    run(Work(table, Advance(table, start, __ffs(pending) - 1)));
  }
}

}  // namespace cwise
