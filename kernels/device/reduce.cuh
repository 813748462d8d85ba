// The traversals that know lines and columns, and can reduce along either. There are no
// atomics, so the order in which terms are combined depends on the shapes alone.
//
// Both take a job with `lines`, `cols`, `parts`, `part_size` and `log2_team`. A team is
// that many adjacent threads, which read adjacent vectors of one line.
#pragma once

#include "table.h"
#include "visitor.cuh"

namespace cwise {

constexpr int kReduceWarps = kReduceThreads / kWarpSize;

// The value of the thread whose place in the warp differs from this one's in these bits.
template <class T>
__device__ T FromPartner(const T& value, unsigned bits) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = __shfl_xor_sync(~0u, word, bits);
  T theirs;
  memcpy(&theirs, words, sizeof(T));
  return theirs;
}

// Shared memory, which all the visitors of a kernel that need this much have in common.
template <int Bytes>
__device__ void* SharedBytes() {
  __shared__ Index memory[(Bytes + 7) / 8];
  return memory;
}

// The totals of a team combined, in its first thread. The whole block must call it.
template <class B, class Totals>
__device__ Totals FoldTeam(Totals totals, unsigned team) {
  for (unsigned distance = min(team, kWarpSize) / 2; distance > 0; distance /= 2) {
    totals = B::Combine(totals, FromPartner(totals, distance));
  }
  if (team > kWarpSize) {
    Totals* of_warps = static_cast<Totals*>(SharedBytes<kReduceWarps * sizeof(Totals)>());
    const unsigned warp = threadIdx.x / kWarpSize;
    if (threadIdx.x % kWarpSize == 0) of_warps[warp] = totals;
    __syncthreads();
    if ((threadIdx.x & (team - 1)) == 0) {
#pragma unroll 1
      for (unsigned w = 1; w < team / kWarpSize; ++w) {
        totals = B::Combine(totals, of_warps[warp + w]);
      }
    }
  }
  return totals;
}

// Runs one thread's share of the `length` elements of a line from `start` on.
template <int Lanes, int Vectors, class B>
__device__ typename B::Totals SweepPart(const B& visitor, At start, unsigned length,
                                        unsigned member, unsigned team) {
  const auto at = [&](unsigned i) {
    return At{start.index + i, start.batch, start.line, start.column + i};
  };
  // A line starts anywhere, but equally far from a vector in every array.
  const unsigned head = min(length, -(unsigned(start.index) + visitor.Skew()) % Lanes);
  const unsigned in_vectors = (length - head) / Lanes * Lanes;
  const unsigned step = team * Lanes;

  // The elements before and after the whole vectors. The first is fetched alongside them.
  const unsigned edges = length - in_vectors;
  const auto at_edge = [&](unsigned edge) { return at(edge < head ? edge : edge + in_vectors); };
  typename B::template Inputs<1> edge_inputs = {};
  if (member < edges) edge_inputs = visitor.template Load<1>(at_edge(member));

  typename B::Totals totals[] = {B::Identity()};
#pragma unroll 1
  for (unsigned i = member * Lanes; i < in_vectors; i += Vectors * step) {
    typename B::template Inputs<Lanes> inputs[Vectors] = {};
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      if (i + v * step < in_vectors)
        inputs[v] = visitor.template Load<Lanes>(at(head + i + v * step));
    }
    typename B::Totals round[] = {B::Identity()};  // Short sums lose less than one long sum.
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      if (B::kIgnoresZeros || i + v * step < in_vectors) {
        visitor.Apply(inputs[v], at(head + i + v * step), round);
      }
    }
    totals[0] = B::Combine(totals[0], round[0]);
  }
#pragma unroll 1
  for (unsigned edge = member; edge < edges; edge += team) {
    if (edge != member) edge_inputs = visitor.template Load<1>(at_edge(edge));
    visitor.Apply(edge_inputs, at_edge(edge), totals);
  }
  return totals[0];
}

// The lines traversal: a team takes one part of one line, and calls Keep(line, part, totals).
// A line with several parts takes whole blocks.
template <int Lanes, int Vectors, class Job, class B>
__device__ void SweepLines(const Job& job, unsigned block, const B& visitor) {
  const unsigned team = 1u << job.log2_team;
  const unsigned member = threadIdx.x & (team - 1);
  Index line = (Index{block} * kReduceThreads + threadIdx.x) >> job.log2_team;
  unsigned part = 0;
  if (job.parts > 1) {
    line = block / job.parts;
    part = block % job.parts;
  }
  const Index column = Index{part} * job.part_size;
  const bool has_work = line < job.lines && column < job.cols;
  const unsigned length = has_work ? min(job.cols - column, Index{job.part_size}) : 0;

  const At start = {line * job.cols + column, visitor.BatchOf(line), line, column};
  auto totals = SweepPart<Lanes, Vectors>(visitor, start, length, member, team);
  if constexpr (B::kReduces) {
    totals = FoldTeam<B>(totals, team);
    if (member == 0 && line < job.lines) visitor.Keep(line, part, totals);
  }
}

// The totals of every team's threads at this place combined, in the first team.
// The whole block must call it, and a team is at most a warp.
template <class B, class Totals>
__device__ Totals FoldAcrossTeams(Totals totals, unsigned team) {
  for (unsigned distance = kWarpSize / 2; distance >= team; distance /= 2) {
    totals = B::Combine(totals, FromPartner(totals, distance));
  }
  Totals* of_threads = static_cast<Totals*>(SharedBytes<kReduceThreads * sizeof(Totals)>());
  of_threads[threadIdx.x] = totals;
  __syncthreads();
  if (threadIdx.x < team) {
#pragma unroll
    for (int warp = 1; warp < kReduceWarps; ++warp) {
      totals = B::Combine(totals, of_threads[warp * kWarpSize + threadIdx.x]);
    }
  }
  __syncthreads();  // The next call uses the same memory.
  return totals;
}

// The columns traversal: a block takes a team's width of columns, in one part of the
// `batch_lines` lines of one batch, and calls Keep(batch, part, column, totals).
// A line must be whole vectors.
template <int Lanes, int Vectors, class Job, class B>
__device__ void SweepColumns(const Job& job, unsigned block, const B& visitor) {
  const unsigned team = 1u << job.log2_team;
  const unsigned teams = kReduceThreads >> job.log2_team;
  const unsigned strips = (job.cols / Lanes + team - 1) >> job.log2_team;
  const unsigned part = block / strips % job.parts, batch = block / strips / job.parts;
  const Index column = (Index{block % strips} * team + (threadIdx.x & (team - 1))) * Lanes;
  const Index lines_before = Index{part} * job.part_size;
  const unsigned length =
      column < job.cols ? min(job.batch_lines - lines_before, Index{job.part_size}) : 0;
  const auto at = [&](unsigned i) {
    const Index line = batch * job.batch_lines + lines_before + i;
    return At{line * job.cols + column, batch, line, column};
  };

  typename B::Totals totals[Lanes];
#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane) totals[lane] = B::Identity();
#pragma unroll 1
  for (unsigned i = threadIdx.x >> job.log2_team; i < length; i += Vectors * teams) {
    typename B::template Inputs<Lanes> inputs[Vectors] = {};
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      if (i + v * teams < length) inputs[v] = visitor.template Load<Lanes>(at(i + v * teams));
    }
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      if (i + v * teams < length) visitor.Apply(inputs[v], at(i + v * teams), totals);
    }
  }
#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane) {
    const auto total = FoldAcrossTeams<B>(totals[lane], team);
    if (threadIdx.x < team && column < job.cols) visitor.Keep(batch, part, column + lane, total);
  }
}

}  // namespace cwise
