// A reduction op on the lines traversal: the sum of Op()(operands[i]...) along lines.
// An op maps zeros to zero.
#pragma once

#include "chunks.cuh"
#include "half.cuh"
#include "reduce.cuh"
#include "table.h"
#include "vector.cuh"

namespace cwise {

template <class Sum>
__device__ void WriteSum(void* sums, Index i, SumFormat format, Sum sum) {
  switch (format) {
    case SumFormat::kF16:
      static_cast<Half*>(sums)[i] = Half(sum);
      break;
    case SumFormat::kBF16:
      static_cast<BFloat16*>(sums)[i] = BFloat16(sum);
      break;
    case SumFormat::kF32:
      static_cast<float*>(sums)[i] = sum;
      break;
    case SumFormat::kF64:
      static_cast<double*>(sums)[i] = sum;
      break;
    case SumFormat::kIsZero:
      static_cast<bool*>(sums)[i] = sum == 0;
      break;
  }
}

template <class Op, class Signature>
class ReduceOp;

template <class Op, class Sum, class T, class... Same>
class ReduceOp<Op, Sum(T, Same...)> : public Visitor {
  static constexpr int kArity = 1 + sizeof...(Same);

 public:
  using Leaf = ReduceLeaf<kArity>;
  static constexpr int kThreads = kReduceThreads;
  // Left to aim at full occupancy, ptxas saves registers by awaiting each load in turn.
  static constexpr int kMinBlocks = 4;

  template <class Table>
  static __device__ void Run(const Table& table) {
    const Location at = Locate(table, blockIdx.x);
    const Leaf& leaf = table.leaves[at.leaf];
    SweepLines<kVectorBytes / sizeof(T), kReduceUnroll>(leaf.reduction, at.chunk, ReduceOp(leaf));
  }

  using Totals = Sum;
  static constexpr bool kReduces = true;
  static constexpr bool kIgnoresZeros = true;
  static __device__ Sum Identity() { return 0; }
  static __device__ Sum Combine(Sum a, Sum b) { return a + b; }

  template <int Lanes>
  struct Inputs {
    Vector<T, Lanes> operands[kArity];
  };

  // The partial sums of a leaf start anywhere in the scratch.
  __device__ unsigned Skew() const {
    return reinterpret_cast<Index>(leaf_.operands[0]) / sizeof(T);
  }

  template <int Lanes>
  __device__ Inputs<Lanes> Load(At at) const {
    Inputs<Lanes> inputs;
#pragma unroll
    for (int k = 0; k < kArity; ++k) {
      const T* data = static_cast<const T*>(leaf_.operands[k]);
      inputs.operands[k] = Vector<T, Lanes>::Load(data + at.index);
    }
    return inputs;
  }

  template <int Lanes>
  __device__ void Apply(const Inputs<Lanes>& inputs, At, Sum (&sums)[1]) const {
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) sums[0] += Term(inputs, lane, PositionsUpTo<kArity>());
  }

  __device__ void Keep(Index line, unsigned part, Sum sum) const {
    const Reduction& job = leaf_.reduction;
    WriteSum(job.sums, line * job.stride + part, job.format, sum);
  }

 private:
  __device__ explicit ReduceOp(const Leaf& leaf) : leaf_(leaf) {}

  template <int Lanes, int... K>
  static __device__ Sum Term(const Inputs<Lanes>& inputs, int lane, Positions<K...>) {
    return Op()(Sum(Widen(inputs.operands[K][lane]))...);
  }

  const Leaf& leaf_;
};

}  // namespace cwise
