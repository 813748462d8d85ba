// The fused loop, which NVRTC compiles around a generated functor: any number of
// arrays in and out, and of totals for each leaf, in one pass.
//
// A functor lists its `Inputs`, `Outputs` and `Totals`, is built from a leaf's
// Scalars, and is called as op(inputs..., outputs..., terms of the totals...).
#pragma once

#include "chunks.cuh"
#include "half.cuh"
#include "reduce.cuh"
#include "table.h"
#include "vector.cuh"

namespace cwise {

struct Scalars {
  const FusedExtras& extras;
  Index leaf;

  template <class T>
  __device__ T Get(int k) const {
    return static_cast<const T*>(extras.scalars[k])[extras.per_leaf >> k & 1 ? leaf : 0];
  }
};

// A tuple: Get<K>(slots) is the one at position K.
template <int K, class T>
struct Slot {
  T value;
};
template <class... Slot>
struct Slots : Slot... {};
template <int K, class T>
__device__ T& Get(Slot<K, T>& slot) {
  return slot.value;
}

template <class... T>
__device__ auto PositionsOf(Types<T...>) {
  return typename PositionsUpTo<sizeof...(T)>::Type();
}

// A total is stored as `Stored` and accumulated as `Wide`. It has an `Identity()`
// and a `Combine(a, b)`.
template <class Op, int Lanes, int Vectors, unsigned ChunkSize, class = typename Op::Inputs,
          class = typename Op::Outputs, class = typename Op::Totals,
          class = decltype(PositionsOf(typename Op::Inputs())),
          class = decltype(PositionsOf(typename Op::Outputs())),
          class = decltype(PositionsOf(typename Op::Totals()))>
class FusedLoop;

template <class Op, int Lanes, int Vectors, unsigned ChunkSize, class... In, class... Out,
          class... Total, int... I, int... O, int... K>
class FusedLoop<Op, Lanes, Vectors, ChunkSize, Types<In...>, Types<Out...>, Types<Total...>,
                Positions<I...>, Positions<O...>, Positions<K...>> {
  static constexpr int kInputs = sizeof...(In);
  static constexpr int kTotals = sizeof...(Total);

 public:
  using Leaf = FusedLeaf<kInputs + sizeof...(Out)>;

  template <class Table>
  static __device__ void Run(const Table& table, const FusedExtras& extras) {
    static_assert(sizeof(Table) == LeavesOffset(Table::kCapacity) + sizeof(table.leaves));
    AwaitPreviousKernel(table.followed);
    if (kTotals > 0 && extras.finishing) {
      const unsigned leaf = blockIdx.x;
      const unsigned end = leaf + 1 < table.count ? table.starts[leaf + 1] : table.chunks;
      (FinishTotal<Total>(extras, K, table.leaves[leaf].head.index, table.starts[leaf], end), ...);
    } else {
      const Location at = Locate(table, blockIdx.x);
      RunChunk(table.leaves[at.leaf], at.chunk * Index{ChunkSize}, extras);
    }
  }

 private:
  static constexpr unsigned kStep = kFusedThreads * Lanes;

  template <class T>
  struct Tile {
    Vector<T, Lanes> vectors[Vectors];
  };

  using Results = Slots<Slot<O, Out>...>;
  using Totals = Slots<Slot<K, typename Total::Wide>...>;

  static __device__ Results Apply(const Op& op, Totals& totals, In... in) {
    Results results;
    Slots<Slot<K, typename Total::Stored>...> terms;
    op(in..., Get<O>(results)..., Get<K>(terms)...);
    ((Get<K>(totals) = Total::Combine(Get<K>(totals), Widen(Get<K>(terms)))), ...);
    return results;
  }

  static __device__ void RunChunk(const Leaf& leaf, Index begin, const FusedExtras& extras) {
    const Op op(Scalars{extras, leaf.head.index});
    const unsigned length = min(leaf.head.size - begin, Index{ChunkSize});
    Totals totals = {{Total::Identity()}...};

#pragma unroll 1
    for (unsigned first = threadIdx.x * Lanes; first < length; first += Vectors * kStep) {
      // Every load comes before any store, which may be to the same buffer.
      Slots<Slot<I, Tile<In>>...> tiles = {
          {Load(static_cast<const In*>(leaf.arrays[I]) + begin, first, length)}...};
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
        if (first + v * kStep + Lanes > length) break;
        Slots<Slot<O, Vector<Out, Lanes>>...> vectors = {};
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane) {
          Results results = Apply(op, totals, Get<I>(tiles).vectors[v][lane]...);
          (Get<O>(vectors).Set(lane, Get<O>(results)), ...);
        }
        const Index i = begin + first + v * kStep;
        (Get<O>(vectors).Store(static_cast<Out*>(leaf.arrays[kInputs + O]) + i), ...);
      }
    }

    // The end of a leaf may not fill a vector.
    if (threadIdx.x < length % Lanes) {
      const Index i = begin + length - 1 - threadIdx.x;
      Results results = Apply(op, totals, static_cast<const In*>(leaf.arrays[I])[i]...);
      ((static_cast<Out*>(leaf.arrays[kInputs + O])[i] = Get<O>(results)), ...);
    }
    (KeepPartial<Total>(Partial<Total>(extras, blockIdx.x, K), Get<K>(totals)), ...);
  }

  template <class T>
  static __device__ Tile<T> Load(const T* data, unsigned first, unsigned length) {
    Tile<T> tile = {};
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      if (first + v * kStep + Lanes <= length) {
        tile.vectors[v] = Vector<T, Lanes>::Load(data + first + v * kStep);
      }
    }
    return tile;
  }

  // ---- Totals: a partial for each chunk, and then a block for each leaf ----

  template <class T>
  static __device__ typename T::Wide* Partial(const FusedExtras& extras, unsigned chunk, int k) {
    return reinterpret_cast<typename T::Wide*>(extras.scratch + Index{chunk} * kTotals + k);
  }

  template <class T>
  static __device__ typename T::Wide BlockTotal(typename T::Wide own) {
    const typename T::Wide total = TeamFold(own, kFusedThreads, T::Combine);
    __syncthreads();  // The next total uses the same shared memory.
    return total;
  }

  template <class T>
  static __device__ void KeepPartial(typename T::Wide* partial, typename T::Wide own) {
    const typename T::Wide total = BlockTotal<T>(own);
    if (threadIdx.x == 0) *partial = total;
  }

  template <class T>
  static __device__ void FinishTotal(const FusedExtras& extras, int k, Index leaf, unsigned begin,
                                     unsigned end) {
    typename T::Wide own = T::Identity();
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (unsigned first = begin + threadIdx.x; first < end; first += kInFlight * kFusedThreads) {
      typename T::Wide partials[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned chunk = first + i * kFusedThreads;
        partials[i] = chunk < end ? *Partial<T>(extras, chunk, k) : T::Identity();
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) own = T::Combine(own, partials[i]);
    }
    using Stored = typename T::Stored;
    const Stored total = Stored(BlockTotal<T>(own));
    if (threadIdx.x == 0) static_cast<Stored*>(extras.totals[k])[leaf] = total;
  }
};

}  // namespace cwise
