// An elementwise op on the map traversal: result[i] = Op()(operands[i]...).
//
// Byte by byte, arithmetic is slower than memory. An op on one-byte dtypes also
// has Op::OnFourBytes<T>(words...), which does the four lanes of a word at once.
#pragma once

#include "elementwise.cuh"
#include "map.cuh"
#include "numeric.cuh"

namespace cwise {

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
template <int K, class T>
__device__ const T& Get(const Slot<K, T>& slot) {
  return slot.value;
}

template <class Signature>
struct OperandPositions;
template <class Out, class... In>
struct OperandPositions<Out(In...)> : PositionsUpTo<sizeof...(In)> {};

template <class Op, class Signature, class = typename OperandPositions<Signature>::Type>
class MapOp;

template <class Op, class Out, class... In, int... K>
class MapOp<Op, Out(In...), Positions<K...>> : public Visitor {
 public:
  using Leaf = MapLeaf<sizeof...(In)>;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 0;  // No demand on occupancy.

  template <class Table>
  static __device__ void Run(const Table& table) {
    if constexpr (Op::kGated) {
      ForEachGatedChunk<Op, decltype(FirstOf(In()...)), Work>(table, RunChunk);
    } else {
      RunChunk(Work(table, Locate(table, blockIdx.x)));
    }
  }

  template <int Lanes>
  using Inputs = Slots<Slot<K, Vector<In, Lanes>>...>;

  template <int Lanes>
  __device__ Inputs<1> Load(At at) const {
    static_assert(Lanes == 1, "RunChunk reads the vectors");
    return {{Vector<In, 1>::Splat(ReadElement<In>(leaf_.operands[K], at.index))}...};
  }

  template <int Lanes>
  __device__ void Apply(const Inputs<Lanes>& inputs, At at, Totals (&)[1]) const {
    Vector<Out, Lanes> result;
    if constexpr (sizeof(Out) == 1 && Lanes > 1) {
#pragma unroll
      for (int i = 0; i < result.kWords; ++i) {
        result.words[i] = Op::template OnFourBytes<Out>(Get<K>(inputs).words[i]...);
      }
    } else {
      result = result.Generate([&](int lane) { return Out(Op()(Widen(Get<K>(inputs)[lane])...)); });
    }
    result.Store(static_cast<Out*>(leaf_.result.data) + at.index);
  }

 private:
  using Work = ResultChunk<Leaf, Out, kThreads>;
  static constexpr int kLanes = Work::kLanes;
  using Tile = Inputs<kLanes>[Work::kVectors];

  template <class First, class... Rest>
  static __device__ First FirstOf(First, Rest...);

  __device__ explicit MapOp(const Leaf& leaf) : leaf_(leaf) {}

  static __device__ void RunChunk(const Work& chunk) {
    Map(chunk, MapOp(chunk.leaf), [&](Tile& tile) {
      if constexpr (sizeof...(In) > 2) {
        if (ReadBroadcastAlike(chunk, tile, Positions<K...>())) return;
      }
      (Read<K, In>(chunk, tile), ...);
    });
  }

  // For a full array and then operands that are broadcast alike, as clip's bounds usually are.
  // Read one by one, each would find its place anew, and wait for the loads of the one before.
  template <int... Other>
  static __device__ bool ReadBroadcastAlike(const Work& chunk, Tile& tile, Positions<0, Other...>) {
    const Operand *operands = chunk.leaf.operands, &second = operands[1];
    const Index size = chunk.leaf.result.size;
    const auto is_alike = [&](const Operand& other) {
      return other.count == second.count && other.repeat == second.repeat;
    };
    if (second.count == 1 || second.count == size || operands[0].count != size) return false;
    if (!(is_alike(operands[Other]) && ...)) return false;

    if (RepeatedRow::Suits(second, kLanes)) {
      const RepeatedRow row(second, chunk.begin);
      chunk.ForEachVector([&](int v, unsigned offset) {
        LoadInto(Get<0>(tile[v]), operands[0], chunk.begin + offset);
        (LoadInto(Get<Other>(tile[v]), operands[Other], row.Element(offset)), ...);
      });
      return true;
    }
    const Window<char, kLanes, Work::kSize> rows(second, chunk.begin, chunk.length);
    if (second.repeat % kLanes != 0 || !rows.usable()) return false;
    Inputs<1> of_rows[Work::kVectors] = {};
    chunk.ForEachVector([&](int v, unsigned offset) {
      LoadInto(Get<0>(tile[v]), operands[0], chunk.begin + offset);
      (LoadInto(Get<Other>(of_rows[v]), operands[Other], rows.Element(offset)), ...);
    });
#pragma unroll
    for (int v = 0; v < Work::kVectors; ++v) {
      ((Get<Other>(tile[v]) = Get<Other>(tile[v]).Splat(Get<Other>(of_rows[v])[0])), ...);
    }
    return true;
  }

  template <class T, int Lanes>
  static __device__ void LoadInto(Vector<T, Lanes>& vector, const Operand& operand, Index element) {
    vector = Vector<T, Lanes>::Load(static_cast<const T*>(operand.data) + element);
  }

  // Branching outside the unrolled loops lets their loads issue back to back.
  template <int Position, class T>
  static __device__ void Read(const Work& chunk, Tile& tile) {
    using Values = Vector<T, kLanes>;
    const Operand& operand = chunk.leaf.operands[Position];
    const T* data = static_cast<const T*>(operand.data);
    const auto fill = [&](auto vector_at) {
      chunk.ForEachVector(
          [&](int v, unsigned offset) { Get<Position>(tile[v]) = vector_at(v, offset); });
    };
    if (sizeof...(In) == 1 || operand.count == chunk.leaf.result.size) {
      fill([&](int, unsigned offset) { return Values::Load(data + chunk.begin + offset); });
    } else if (operand.count == 1) {
      const Values splat = Values::Splat(*data);
#pragma unroll
      for (int v = 0; v < Work::kVectors; ++v) Get<Position>(tile[v]) = splat;
    } else if (RepeatedRow::Suits(operand, kLanes)) {
      const RepeatedRow row(operand, chunk.begin);
      fill([&](int, unsigned offset) { return Values::Load(data + row.Element(offset)); });
    } else if (const Window<T, kLanes, Work::kSize> rows(operand, chunk.begin, chunk.length);
               rows.usable()) {
      Seam<T, kLanes> seams[Work::kVectors] = {};
      chunk.ForEachVector([&](int v, unsigned offset) { seams[v] = rows.Load(offset); });
      fill([&](int v, unsigned) { return seams[v].Values(); });
    } else {
      fill([&](int, unsigned offset) { return Gather<T, kLanes>(operand, chunk.begin + offset); });
    }
  }

  const Leaf& leaf_;
};

}  // namespace cwise
