// The choose traversal: select for rows of a vector or more. It reads only the branch
// that a row takes, and nothing if that branch has the result's buffer.
//
// Leaves are counted in bytes, so one launch serves every dtype. A branch is
// whole, or repeats with some period; its own elements never repeat in turn.
#pragma once

#include "elementwise.cuh"

namespace cwise {

class ChooseTraversal {
 public:
  using Leaf = MapLeaf<3>;
  static constexpr int kThreads = 64;  // Few, so that each finds its rows once for many bytes.
  static constexpr int kMinBlocks = 0;

  static __device__ int Chosen(bool cond) { return cond ? 1 : 2; }

  template <class Table>
  static __device__ void Run(const Table& table) {
    ForEachGatedChunk<ChooseTraversal, bool, Work>(table, Copy);
  }

 private:
  using Byte = unsigned char;
  using Bytes = Vector<Byte, kVectorBytes>;
  using Work = ResultChunk<Leaf, Byte, kThreads>;

  // The sets below have a bit for each of the thread's vectors. Settling them first
  // leaves the usual case, a straight copy, with no wait between loads.
  static __device__ void Copy(const Work& chunk) {
    const Leaf& leaf = chunk.leaf;
    const Operand &cond = leaf.operands[0], &x = leaf.operands[1], &y = leaf.operands[2];

    unsigned from_x = 0, from_y = 0, all = 0;
    chunk.ForEachVector([&](int v, unsigned) { all |= 1 << v; });
    if (const Window<Byte, kVectorBytes, Work::kSize> rows(cond, chunk.begin, chunk.length);
        all != 0 && rows.usable()) {
#pragma unroll
      for (int v = 0; v < Work::kVectors; ++v) {
        const auto seam = rows.Load(all >> v & 1 ? Work::Offset(v) : 0);
        from_x |= ((seam.before != 0) & (seam.after != 0)) << v;
        from_y |= ((seam.before | seam.after) == 0) << v;
      }
    }
    const auto taking = [&](bool x_counts, bool y_counts) {
      return all & ((x_counts ? from_x : 0) | (y_counts ? from_y : 0));
    };
    const Byte *x_run = RunFor(chunk, x), *y_run = RunFor(chunk, y);
    const unsigned straight = taking(x_run != nullptr, y_run != nullptr);
    const unsigned copied = straight & ~taking(x_run == chunk.out(), y_run == chunk.out());

    Bytes values[Work::kVectors] = {};
#pragma unroll
    for (int v = 0; v < Work::kVectors; ++v) {
      const Byte* source = from_x >> v & 1 ? x_run : y_run;
      if (copied >> v & 1) values[v] = Bytes::Load(source + Work::Offset(v));
    }
#pragma unroll
    for (int v = 0; v < Work::kVectors; ++v) {
      if (copied >> v & 1) values[v].Store(chunk.out() + Work::Offset(v));
    }

    for (unsigned rest = all & ~straight; rest != 0; rest &= rest - 1) {
      const int v = __ffs(rest) - 1;
      const Index i = chunk.begin + Work::Offset(v);
      const bool one_branch = (from_x | from_y) >> v & 1;
      const Bytes value = one_branch ? Read(leaf, from_x >> v & 1, i) : ReadAcrossRows(leaf, i);
      value.Store(chunk.out() + Work::Offset(v));
    }
    chunk.ForTail([&](unsigned offset) {
      const Index i = chunk.begin + offset;
      chunk.out()[offset] = ReadElement<Byte>(ReadElement<bool>(cond, i) ? x : y, i);
    });
  }

  // A branch's bytes for a chunk, if they are in one aligned run.
  static __device__ const Byte* RunFor(const Work& chunk, const Operand& branch) {
    if (branch.count < chunk.length) return nullptr;
    const Index start = chunk.begin < branch.count ? chunk.begin : chunk.begin % branch.count;
    const bool is_run = start % kVectorBytes == 0 && start + chunk.length <= branch.count;
    return is_run ? static_cast<const Byte*>(branch.data) + start : nullptr;
  }

  static __device__ Bytes ReadAcrossRows(const Leaf& leaf, Index i) {
    const Operand& cond = leaf.operands[0];
    const bool* flags = static_cast<const bool*>(cond.data);
    const Cursor cursor(cond, i);
    const bool before = flags[cursor.element], after = flags[NextElement(cond, cursor.element)];
    return Bytes::Splice(Read(leaf, before, i), Read(leaf, after, i),
                         min(cursor.repeats_left, Index{kVectorBytes}));
  }

  static __device__ Bytes Read(const Leaf& leaf, bool cond, Index i) {
    const Operand& branch = leaf.operands[Chosen(cond)];
    const Byte* data = static_cast<const Byte*>(branch.data);
    if (branch.count == leaf.result.size) return Bytes::Load(data + i);
    if (branch.count == 1) return Repeat<unsigned char>(data);
    if (branch.count == 2) return Repeat<unsigned short>(data);
    if (branch.count == 4) return Repeat<unsigned>(data);
    if (branch.count % 4 != 0) return Gather<Byte, kVectorBytes>(branch, i);
    const Operand words = {data, 1, branch.count / 4, branch.inverse};
    return BitCast<Bytes>(Gather<unsigned, kVectorBytes / 4>(words, i / 4));
  }

  template <class T>
  static __device__ Bytes Repeat(const Byte* data) {
    using Values = Vector<T, kVectorBytes / sizeof(T)>;
    return BitCast<Bytes>(Values::Splat(*reinterpret_cast<const T*>(data)));
  }
};

}  // namespace cwise
