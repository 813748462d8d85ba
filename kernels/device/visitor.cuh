// What the traversals run. A traversal decides which elements each thread visits, and how
// totals meet; a visitor does the work there. The ops wrap their functors in one, and
// `fuse` writes its own. A visitor has:
//
//   Inputs<Lanes>              what it reads for that many adjacent elements
//   Load<Lanes>(at)            reads them
//   Apply(inputs, at, totals)  stores their outputs, and adds lane i's terms to
//                              totals[i], or to the only one that there is
//
// and, if it reduces, its own `Totals`, `Identity`, `Combine` and `Keep`.
// A thread loads several vectors before it applies any, so that they are in flight
// together. It owns their elements, so an output may have an input's buffer.
#pragma once

#include "table.h"

namespace cwise {

// An element of a leaf that is seen as batches of matrices. The map traversal gives only `index`.
struct At {
  Index index;
  Index batch;
  Index line;  // Counted through all the batches.
  Index column;
};

// A visitor derives from this, and hides what it does otherwise.
struct Visitor {
  struct Totals {};
  static constexpr bool kReduces = false;
  // If so, a traversal may apply zeros in place of the vectors that lie past the end.
  static constexpr bool kIgnoresZeros = false;

  static __device__ Totals Identity() { return {}; }
  static __device__ Totals Combine(Totals, Totals) { return {}; }
  __device__ Index BatchOf(Index) const { return 0; }
  // How many elements the arrays start after the start of a vector.
  __device__ unsigned Skew() const { return 0; }
};

}  // namespace cwise
