// What the host tells a kernel. Everything travels as a kernel argument, so a
// launch needs no copy to the device and survives CUDA graph capture.
//
// The headers in this folder include nothing but each other, which keeps them
// quick to compile, and lets NVRTC compile them wherever it runs.
#pragma once

namespace cwise {

using Index = unsigned long long;

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;
constexpr int kMaxArgumentBytes = 32764;  // Since CUDA 12.1.

// The leaves of one launch. Each is cut into chunks, a block's unit of work.
template <class Leaf, int Capacity>
struct Table {
  static constexpr int kCapacity = Capacity;
  unsigned count;
  unsigned chunks;
  unsigned short group;  // If not 0, a block has this many chunks, and most may need no work.
  bool followed;         // The next kernel on the stream is ours, and so knows to await this one.
  unsigned starts[Capacity];  // The first chunk of each leaf.
  Leaf leaves[Capacity];
};

// Where a Table's leaves start.
#ifdef __CUDACC__
__host__ __device__
#endif
    constexpr Index LeavesOffset(Index capacity) {
  return (12 + capacity * sizeof(unsigned) + 7) / 8 * 8;
}

// ---- Elementwise ops ----

// Chunks of 4 KB match a device-to-device copy on Hopper; larger ones lose 2%.
constexpr int kChunkBytes = 4096;

// Element i of the result reads data[i / repeat % count]. That covers a full
// array, a scalar, a value per row, a repeated row and a value per channel.
struct Operand {
  const void* data;
  Index repeat;
  Index count;
  Index inverse;  // (2^64 - 1) / repeat, to divide by multiplying.
};

struct MapResult {
  void* data;
  Index size;
};

template <int Arity>
struct MapLeaf {
  MapResult result;
  Operand operands[Arity];
};

// ---- Reductions ----

constexpr int kReduceThreads = 256;
constexpr int kReduceUnroll = 4;  // Vectors in flight per thread and operand.

// A long line is cut into parts of at least this size. Stored programs have sized
// their scratch by it, so it can grow but never shrink.
constexpr Index kMinPartBytes = 32 << 10;
static_assert(kMinPartBytes >= kReduceThreads * kReduceUnroll * kVectorBytes,
              "a part takes a block");

// How a sum is written. kIsZero writes a boolean.
enum class SumFormat : unsigned char { kF16, kBF16, kF32, kF64, kIsZero };

// Each of `lines` lines is cut into `parts` parts, and a team of threads adds up
// one part into sums[line * stride + part].
struct Reduction {
  void* sums;
  Index lines;
  Index cols;
  unsigned stride;
  unsigned parts;
  unsigned part_size;
  unsigned char log2_team;  // A line with several parts takes whole blocks.
  SumFormat format;
};

template <int Arity>
struct ReduceLeaf {
  Reduction reduction;
  const void* operands[Arity];
};

}  // namespace cwise
