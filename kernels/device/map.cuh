// The map traversal: each block runs a visitor on one chunk of a flat leaf.
#pragma once

#include "visitor.cuh"

namespace cwise {

template <int Threads, int Lanes, int Vectors>
struct Chunk {
  static constexpr int kLanes = Lanes;
  static constexpr int kVectors = Vectors;  // Per thread.
  static constexpr int kSize = Threads * Lanes * Vectors;

  Index begin;
  unsigned length;

  __device__ Chunk(Index leaf_size, unsigned number)
      : begin(number * Index{kSize}), length(min(leaf_size - begin, Index{kSize})) {}

  // Where this thread's vector v starts in the chunk.
  static __device__ unsigned Offset(int v) { return (v * Threads + threadIdx.x) * kLanes; }

  // Calls visit(v, offset) for each of this thread's whole vectors.
  template <class Visit>
  __device__ void ForEachVector(Visit visit) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (Offset(v) + kLanes <= length) visit(v, Offset(v));
    }
  }

  // Calls visit(offset) for the end of a leaf that does not fill a vector.
  template <class Visit>
  __device__ void ForTail(Visit visit) const {
    if (threadIdx.x < length % kLanes) visit(length - 1 - threadIdx.x);
  }
};

// `load(inputs)` fills in the thread's vectors.
template <class Work, class B, class Load>
__device__ void Map(const Work& chunk, const B& visitor, Load load) {
  typename B::template Inputs<Work::kLanes> inputs[Work::kVectors] = {};
  typename B::Totals none[1];
  load(inputs);
  chunk.ForEachVector(
      [&](int v, unsigned offset) { visitor.Apply(inputs[v], {chunk.begin + offset}, none); });
  chunk.ForTail([&](unsigned offset) {
    const At at = {chunk.begin + offset};
    visitor.Apply(visitor.template Load<1>(at), at, none);
  });
}

template <class Work, class B>
__device__ void Map(const Work& chunk, const B& visitor) {
  Map(chunk, visitor, [&](auto& inputs) {
    chunk.ForEachVector([&](int v, unsigned offset) {
      inputs[v] = visitor.template Load<Work::kLanes>({chunk.begin + offset});
    });
  });
}

}  // namespace cwise
