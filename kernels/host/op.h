// Compiled ops as the handlers see them. Nothing here is a template, so that
// the handlers and XLA's C++ headers are compiled once, and not by nvcc.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace cwise {

using Dtype = XLA_FFI_DataType;

// Stands for the result's dtype in a kernel that only moves bits.
constexpr Dtype kAnyDtype = XLA_FFI_DataType_INVALID;

// A __global__ function that takes a Table of `capacity` leaves.
struct Entry {
  const void* function;
  unsigned threads;
  std::size_t capacity;
  std::size_t leaves_offset;
};

// An op for one set of dtypes.
struct Kernel {
  Dtype result;  // For a reduction, what it accumulates in.
  std::size_t result_bytes;
  std::vector<Dtype> operands;
  std::vector<Entry> entries;  // By rising capacity.
};

struct Op {
  std::string name;
  bool gated;
  std::vector<Kernel> kernels;
  const Kernel* by_rows;        // The choose traversal, for the leaves of a select that suit it.
  XLA_FFI_Handler* initialize;  // XLA runs this stage before it executes or captures anything.
  XLA_FFI_Handler* execute;

  std::size_t arity() const { return kernels.front().operands.size(); }
};

// Every op adds itself while the module loads.
inline std::vector<const Op*>& Ops() {
  static std::vector<const Op*> ops;
  return ops;
}

// An XLA FFI handler bound to one op.
class Handler {
 public:
  virtual ~Handler() = default;
  virtual XLA_FFI_Error* Call(XLA_FFI_CallFrame* frame) const = 0;
};

const Handler* BindLoad(const Op& op);
const Handler* BindMap(const Op& op);
const Handler* BindReduce(const Op& op);

// The op that adds up every reduction's partial sums.
const Op& SumOp();

}  // namespace cwise
