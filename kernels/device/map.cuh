// The map loop: result[i] = Op()(operands[i]...).
//
// Byte by byte, arithmetic is slower than memory. An op on one-byte dtypes also
// has Op::OnFourBytes<T>(words...), which does the four lanes of a word at once.
#pragma once

#include "elementwise.cuh"
#include "numeric.cuh"

namespace cwise {

template <class Op, class Signature>
class MapLoop;

template <class Op, class Out, class First, class... Rest>
class MapLoop<Op, Out(First, Rest...)> {
 public:
  using Leaf = MapLeaf<1 + sizeof...(Rest)>;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 0;  // No demand on occupancy.

  template <class Table>
  static __device__ void Run(const Table& table) {
    const auto run = [](const Work& chunk) { Map(chunk, PositionsUpTo<sizeof...(Rest)>()); };
    if constexpr (Op::kGated) {
      ForEachGatedChunk<Op, First, Work>(table, run);
    } else {
      run(Work(table, Locate(table, blockIdx.x)));
    }
  }

 private:
  using Work = Chunk<Leaf, Out, kThreads>;
  static constexpr int kLanes = Work::kLanes;

  template <class T>
  using Values = Vector<T, kLanes>;

  // A thread's share of a chunk.
  template <class T>
  struct Tile {
    Values<T> vectors[Work::kVectors];
  };

  template <int... K>
  static __device__ void Map(const Work& chunk, Positions<K...>) {
    const Operand* operands = chunk.leaf.operands;
    Write(chunk, Read<First>(chunk, operands[0]), Read<Rest>(chunk, operands[K + 1])...);
    chunk.WriteTail([&](Index i) {
      return Apply(ReadElement<First>(operands[0], i), ReadElement<Rest>(operands[K + 1], i)...);
    });
  }

  // Branching outside the unrolled loops lets their loads issue back to back.
  template <class T>
  static __device__ Tile<T> Read(const Work& chunk, const Operand& operand) {
    const T* data = static_cast<const T*>(operand.data);
    Tile<T> tile = {};
    if (sizeof...(Rest) == 0 || operand.count == chunk.leaf.result.size) {
      chunk.ForEachVector([&](int v, unsigned offset) {
        tile.vectors[v] = Values<T>::Load(data + chunk.begin + offset);
      });
    } else if (operand.count == 1) {
      const Values<T> splat = Values<T>::Splat(*data);
#pragma unroll
      for (int v = 0; v < Work::kVectors; ++v) tile.vectors[v] = splat;
    } else if (operand.repeat == 1 && operand.count % kLanes == 0 && operand.count < 1u << 31) {
      const unsigned first = Cursor(operand, chunk.begin).element;  // One row, over and over.
      chunk.ForEachVector([&](int v, unsigned offset) {
        tile.vectors[v] = Values<T>::Load(data + (first + offset) % unsigned(operand.count));
      });
    } else if (const Window<T, kLanes, Work::kSize> rows(operand, chunk.begin, chunk.length);
               rows.usable()) {
      Seam<T, kLanes> seams[Work::kVectors] = {};
      chunk.ForEachVector([&](int v, unsigned offset) { seams[v] = rows.Load(offset); });
      chunk.ForEachVector([&](int v, unsigned) { tile.vectors[v] = seams[v].Values(); });
    } else {
      chunk.ForEachVector([&](int v, unsigned offset) {
        tile.vectors[v] = Gather<T, kLanes>(operand, chunk.begin + offset);
      });
    }
    return tile;
  }

  static __device__ void Write(const Work& chunk, const Tile<First>& first,
                               const Tile<Rest>&... rest) {
    chunk.ForEachVector([&](int v, unsigned offset) {
      Apply(first.vectors[v], rest.vectors[v]...).Store(chunk.out() + offset);
    });
  }

  static __device__ Out Apply(First first, Rest... rest) {
    return Out(Op()(Widen(first), Widen(rest)...));
  }

  static __device__ Values<Out> Apply(const Values<First>& first, const Values<Rest>&... rest) {
    if constexpr (sizeof(Out) == 1) {
      Values<Out> result;
#pragma unroll
      for (int i = 0; i < result.kWords; ++i) {
        result.words[i] = Op::template OnFourBytes<Out>(first.words[i], rest.words[i]...);
      }
      return result;
    } else {
      return Values<Out>::Generate([&](int lane) { return Apply(first[lane], rest[lane]...); });
    }
  }
};

}  // namespace cwise
