// The reduce loop: the sum of Op()(operands[i]...) along rows. An op maps zeros
// to zero. The order of the additions depends on the shapes alone.
#pragma once

#include "chunks.cuh"
#include "half.cuh"
#include "table.h"
#include "vector.cuh"

namespace cwise {

// The values of a team of adjacent threads combined, in the team's first thread.
// Every thread of the block must call it.
template <class T, class Combine>
__device__ T TeamFold(T value, unsigned team, Combine combine) {
  for (unsigned distance = min(team, kWarpSize) / 2; distance > 0; distance /= 2) {
    value = combine(value, T(__shfl_xor_sync(~0u, +value, distance)));
  }
  if (team > kWarpSize) {
    __shared__ T warp_values[kReduceThreads / kWarpSize];
    const unsigned warp = threadIdx.x / kWarpSize;
    if (threadIdx.x % kWarpSize == 0) warp_values[warp] = value;
    __syncthreads();
    if ((threadIdx.x & (team - 1)) == 0) {
#pragma unroll 1
      for (unsigned w = 1; w < team / kWarpSize; ++w) value = combine(value, warp_values[warp + w]);
    }
  }
  return value;
}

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
class ReduceLoop;

template <class Op, class Sum, class T, class... Same>
class ReduceLoop<Op, Sum(T, Same...)> {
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
    const Reduction& job = leaf.reduction;
    const unsigned team = 1u << job.log2_team;
    const unsigned member = threadIdx.x & (team - 1);

    Index row = (Index{at.chunk} * kReduceThreads + threadIdx.x) >> job.log2_team;
    unsigned part = 0;
    if (job.parts > 1) {
      row = at.chunk / job.parts;
      part = at.chunk % job.parts;
    }
    const Index column = Index{part} * job.part_size;
    const unsigned length = row < job.rows ? min(job.cols - column, Index{job.part_size}) : 0;

    Sum sum =
        MemberSum(leaf, row * job.cols + column, length, member, team, PositionsUpTo<kArity>());
    sum = TeamFold(sum, team, [](Sum a, Sum b) { return a + b; });
    if (member == 0 && row < job.rows) WriteSum(job.sums, row * job.stride + part, job.format, sum);
  }

 private:
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  using Values = Vector<T, kLanes>;

  // One thread's share of the `length` elements from `begin` on.
  template <int... K>
  static __device__ Sum MemberSum(const Leaf& leaf, Index begin, unsigned length, unsigned member,
                                  unsigned team, Positions<K...>) {
    const T* data[] = {static_cast<const T*>(leaf.operands[K]) + begin...};
    // A row starts anywhere, but equally far from a vector in every operand.
    const unsigned to_vector = -reinterpret_cast<Index>(data[0]) % kVectorBytes / sizeof(T);
    const unsigned head = min(length, to_vector);
    const unsigned body = (length - head) / kLanes * kLanes;
    const unsigned step = team * kLanes;

    // The elements before and after the whole vectors. The first is fetched alongside them.
    const unsigned edges = length - body;
    const auto read_edge = [&](int k, unsigned e) { return data[k][e < head ? e : e + body]; };
    const T first_edge[] = {member < edges ? read_edge(K, member) : T{}...};

    Sum sum = 0;
#pragma unroll 1
    for (unsigned i = member * kLanes; i < body; i += kReduceUnroll * step) {
      Values values[kReduceUnroll][kArity] = {};
#pragma unroll
      for (int v = 0; v < kReduceUnroll; ++v) {
        if (i + v * step < body) {
          ((values[v][K] = Values::Load(data[K] + head + i + v * step)), ...);
        }
      }
      Sum round = 0;  // Short runs of additions lose less than one long run.
#pragma unroll
      for (int v = 0; v < kReduceUnroll; ++v) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) round += Op()(Sum(Widen(values[v][K][lane]))...);
      }
      sum += round;
    }
    sum += Op()(Sum(Widen(first_edge[K]))...);
#pragma unroll 1
    for (unsigned edge = member + team; edge < edges; edge += team) {
      sum += Op()(Sum(Widen(read_edge(K, edge)))...);
    }
    return sum;
  }
};

}  // namespace cwise
