// What the source of a user's loop is written with. A thread, or a team, takes one row through.
#pragma once

#include "chunks.cuh"
#include "complex.cuh"
#include "lax.cuh"
#include "team.cuh"
#include "vector.cuh"

// A step that became a call would keep the loop's state in memory.
#define CWISE_INLINE __attribute__((always_inline))

namespace cwise {

using Position = long long;

struct IntoRegisters {
  template <class T>
  __device__ T operator()(const T& element) const {
    return element;
  }
};

struct IntoCache {
  template <class T>
  __device__ T operator()(const T& element) const {
    const Index address = __cvta_generic_to_global(&element);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
    return {};
  }
};

// Runs `step(t, fetch(t, IntoRegisters))` for each t, from the last if `Reverse`.
//
// A thread waits for all its loads at once, so it fetches the next `Depth` steps' items before it
// starts on those that it has. With few rows, nothing else could hide the memory's latency.
// Where registers hold too little for that, the cache is given the items `Lead` steps further on.
template <Position Length, int Depth, int Lead, bool Reverse, class Fetch, class Step>
__device__ inline CWISE_INLINE void Scan(Fetch fetch, Step step) {
  static_assert(Depth <= Length);
  using Items = decltype(fetch(0, IntoRegisters{}));
  constexpr Position kInWholeRuns = Length / Depth * Depth;
  const auto time = [](Position count) { return Reverse ? Length - 1 - count : count; };

  Items ahead[Depth];
#pragma unroll
  for (int k = 0; k < Depth; ++k) ahead[k] = fetch(time(k), IntoRegisters{});
#pragma unroll 1
  for (Position done = 0; done < kInWholeRuns; done += Depth) {
    Items items[Depth];
    const Position next = min(done + Depth, Length - Depth);
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
      items[k] = ahead[k];
      ahead[k] = fetch(time(next + k), IntoRegisters{});
    }
    if (Lead > 0 && next + Lead + Depth <= Length) {
#pragma unroll
      for (int k = 0; k < Depth; ++k) fetch(time(next + Lead + k), IntoCache{});
    }
#pragma unroll
    for (int k = 0; k < Depth; ++k) step(time(done + k), items[k]);
  }
  // The last fetch ended at the last step.
#pragma unroll
  for (int k = Depth - Length % Depth; k < Depth; ++k) step(time(Length - Depth + k), ahead[k]);
}

// A thread's own short array. A computed index would move it out of registers, so an index is
// compared with each of the `Count` that it may be.
template <class T, int Size>
struct Searched {
  T elements[Size] = {};

  template <int First, int Stride, int Count>
  __device__ T Get(int index) const {
    T found = elements[First];
#pragma unroll
    for (int i = 1; i < Count; ++i) found = i == index ? T(elements[First + i * Stride]) : found;
    return found;
  }

  template <int First, int Stride, int Count>
  __device__ void Set(int index, T value) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      elements[First + i * Stride] = i == index ? value : T(elements[First + i * Stride]);
    }
  }
};

// The nearest start that keeps a window inside its array.
template <class T>
__device__ Position Clamped(T start, Position last) {
  return start < 0 ? 0 : min(Index(start), Index(last));
}

}  // namespace cwise
