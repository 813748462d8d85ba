// What a file in ops/ needs to turn a functor into kernels and an FFI handler.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/map_op.cuh"
#include "device/reduce_op.cuh"
#include "host/op.h"

namespace cwise {

// ---- Dtypes ----

// Any dtype of this size, for an op that only moves bits.
template <int Bytes>
struct alignas(Bytes) Bits {
  typename WordFor<Bytes>::Type words[(Bytes + 3) / 4];
};

template <class T>
constexpr Dtype kDtype = T::kHasNoDtype;
template <int Bytes>
constexpr Dtype kDtype<Bits<Bytes>> = kAnyDtype;
#define CWISE_DTYPE(T, name) \
  template <>                \
  inline constexpr Dtype kDtype<T> = XLA_FFI_DataType_##name
CWISE_DTYPE(bool, PRED);
CWISE_DTYPE(std::int8_t, S8);
CWISE_DTYPE(std::int16_t, S16);
CWISE_DTYPE(std::int32_t, S32);
CWISE_DTYPE(std::int64_t, S64);
CWISE_DTYPE(std::uint8_t, U8);
CWISE_DTYPE(std::uint16_t, U16);
CWISE_DTYPE(std::uint32_t, U32);
CWISE_DTYPE(std::uint64_t, U64);
CWISE_DTYPE(Half, F16);
CWISE_DTYPE(BFloat16, BF16);
CWISE_DTYPE(float, F32);
CWISE_DTYPE(double, F64);
CWISE_DTYPE(Complex<float>, C64);
CWISE_DTYPE(Complex<double>, C128);
#undef CWISE_DTYPE

using Floats = Types<Half, BFloat16, float, double>;
using Complexes = Types<Complex<float>, Complex<double>>;
using SignedIntegers = Types<std::int8_t, std::int16_t, std::int32_t, std::int64_t>;
using UnsignedIntegers = Types<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>;

// The real type that T is computed in.
template <class T>
using WideReal = std::conditional_t<std::is_same_v<T, double> || std::is_same_v<T, Complex<double>>,
                                    double, float>;

// ---- Functors ----
//
// A functor derives from one of these, and states its `Dtypes` and, for each T
// among them, the `Signature<T>` of its buffers.

struct Elementwise {
  static constexpr bool kGated = false;  // See device/elementwise.cuh.
  static constexpr bool kTrees = false;  // Whether many leaves share a launch.
  template <class Functor, class Signature>
  using Traversal = MapOp<Functor, Signature>;
  static const Handler* Bind(const Op& op) { return BindMap(op); }
};

// The result in a reduction's Signature is the type that it accumulates in.
struct Summed {
  static constexpr bool kGated = false;
  static constexpr bool kTrees = true;
  template <class Functor, class Signature>
  using Traversal = ReduceOp<Functor, Signature>;
  static const Handler* Bind(const Op& op) { return BindReduce(op); }
};

// ---- Kernels ----

template <class Traversal, class Table>
__global__ void __launch_bounds__(Traversal::kThreads, Traversal::kMinBlocks)
    Run(const __grid_constant__ Table table) {
  AwaitPreviousKernel(table.followed);
  Traversal::Run(table);
}

template <class Traversal, int Capacity>
Entry MakeEntry() {
  using Leaves = Table<typename Traversal::Leaf, Capacity>;
  static_assert(sizeof(Leaves) <= kMaxArgumentBytes);
  static_assert(offsetof(Leaves, leaves) == LeavesOffset(Capacity));
  return {reinterpret_cast<const void*>(Run<Traversal, Leaves>), Traversal::kThreads, Capacity,
          LeavesOffset(Capacity)};
}

// Outside a CUDA graph a launch copies the whole table, a microsecond for each 4 KB.
template <class Traversal, bool Trees>
std::vector<Entry> MakeEntries() {
  if constexpr (Trees) {
    constexpr int kRoom = kMaxArgumentBytes - 16;  // Less a table's counts and padding.
    constexpr int kCapacity = kRoom / (sizeof(typename Traversal::Leaf) + sizeof(unsigned));
    return {MakeEntry<Traversal, 1>(), MakeEntry<Traversal, kCapacity / 3>(),
            MakeEntry<Traversal, kCapacity>()};
  } else {
    return {MakeEntry<Traversal, 1>()};
  }
}

// Passes a type to a function that takes it apart.
template <class T>
T* Null() {
  return nullptr;
}

template <class Functor, class Out, class... In>
Kernel MakeKernel(Out (*)(In...)) {
  using Traversal = typename Functor::template Traversal<Functor, Out(In...)>;
  return {kDtype<Out>, sizeof(Out), {kDtype<In>...}, MakeEntries<Traversal, Functor::kTrees>()};
}

template <class Functor, class T>
void AddKernels(Op& op, T*) {
  op.kernels.push_back(MakeKernel<Functor>(Null<typename Functor::template Signature<T>>()));
}
template <class Functor, class... T>
void AddKernels(Op& op, Types<T...>*) {
  (AddKernels<Functor>(op, Null<T>()), ...);
}

// Compiles a functor's kernels and offers them to Python as `name`.
template <class Functor>
const Op& DefineOp(const char* name, const Kernel* by_rows = nullptr) {
  static Op op = {name, Functor::kGated, {}, by_rows};
  op.initialize = [](XLA_FFI_CallFrame* frame) {
    static const Handler* handler = BindLoad(op);
    return handler->Call(frame);
  };
  op.execute = [](XLA_FFI_CallFrame* frame) {
    static const Handler* handler = Functor::Bind(op);
    return handler->Call(frame);
  };
  AddKernels<Functor>(op, Null<typename Functor::Dtypes>());
  Ops().push_back(&op);
  return op;
}

}  // namespace cwise
