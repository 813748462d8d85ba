// What a block does first: await the kernel before it, and find its leaf.
#pragma once

#include "table.h"

namespace cwise {

// From Hopper on, a kernel may start while the one before it ends, which hides a
// microsecond of launch. It must call this before it touches memory.
__device__ inline void AwaitPreviousKernel(bool let_next_start) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (let_next_start) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The last of `count` rising starts that is not after `chunk`.
template <class Start>
__device__ unsigned LastNotAfter(unsigned count, unsigned chunk, Start start) {
  unsigned low = 0;
  for (unsigned high = count; high - low > 1;) {
    const unsigned middle = (low + high) / 2;
    (start(middle) <= chunk ? low : high) = middle;
  }
  return low;
}

struct Location {
  unsigned leaf;
  unsigned chunk;  // Counted from the start of the leaf.
};

template <class Table>
__device__ Location Locate(const Table& table, unsigned chunk) {
  if constexpr (Table::kCapacity == 1) {
    return {0, chunk};
  } else {
    const unsigned leaf =
        LastNotAfter(table.count, chunk, [&](unsigned i) { return table.starts[i]; });
    return {leaf, chunk - table.starts[leaf]};
  }
}

// The location `count` chunks after another, which saves a search.
template <class Table>
__device__ Location Advance(const Table& table, Location at, unsigned count) {
  if constexpr (Table::kCapacity == 1) {
    return {0, at.chunk + count};
  } else {
    const unsigned chunk = table.starts[at.leaf] + at.chunk + count;
    while (at.leaf + 1 < table.count && table.starts[at.leaf + 1] <= chunk) ++at.leaf;
    return {at.leaf, chunk - table.starts[at.leaf]};
  }
}

}  // namespace cwise
