// What the source that `fuse` generates is written with, beside the traversals.
//
// Such a kernel's one argument is a table of words. The source declares the records
// in it, and the handler knows nothing of them.
#pragma once

#include "chunks.cuh"
#include "half.cuh"
#include "lax.cuh"
#include "map.cuh"
#include "reduce.cuh"
#include "vector.cuh"

namespace cwise {

template <int Count>
struct Words {
  Index words[Count];

  template <class Record>
  __device__ const Record& From(unsigned word) const {
    return *reinterpret_cast<const Record*>(words + word);
  }
};

// This block's entry, among some that rise in their `first_block`.
template <class Entry>
__device__ const Entry& FindEntry(const Entry* entries, unsigned count) {
  return entries[LastNotAfter(count, blockIdx.x,
                              [=](unsigned i) { return entries[i].first_block; })];
}

// The nearest slab that exists, as in XLA's dynamic slices.
template <class T>
__device__ Index ClampedSlab(T slab, Index slabs) {
  return slab < 0 ? 0 : min(Index(slab), slabs - 1);
}

// For a leaf whose size is not known before the program runs.
__device__ inline unsigned SizeOfParts(Index size, unsigned parts) {
  return (size / parts / kReduceThreads + 1) * kReduceThreads;
}

template <class Reducer, class T>
struct VectorVisitor : Reducer {
  const T* data;

  template <int Lanes>
  using Inputs = Vector<T, Lanes>;

  template <int Lanes>
  __device__ Inputs<Lanes> Load(At at) const {
    return Inputs<Lanes>::Load(data + at.index);
  }

  template <int Lanes>
  __device__ void Apply(const Inputs<Lanes>& terms, At,
                        typename Reducer::Totals (&totals)[1]) const {
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      totals[0] = Reducer::Combine(totals[0], {Widen(terms[lane])});
    }
  }
};

// The total of a whole vector, in the block's first thread. The whole block must call it.
template <class Reducer, class T>
__device__ typename Reducer::Totals FoldVector(const T* data, unsigned length) {
  VectorVisitor<Reducer, T> visitor;
  visitor.data = data;
  const auto own = SweepPart<kVectorBytes / sizeof(T), kReduceUnroll>(visitor, {}, length,
                                                                      threadIdx.x, kReduceThreads);
  const auto totals = FoldTeam<Reducer>(own, kReduceThreads);
  __syncthreads();  // The next call uses the same shared memory.
  return totals;
}

}  // namespace cwise
