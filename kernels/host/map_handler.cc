// The handler of every elementwise op.
//
// A call has one result per leaf. An operand lines up with the leading axes of
// its result and broadcasts over the rest and over its own axes of size 1. The
// axes that it does not broadcast over must be adjacent.

#include <algorithm>

#include "host/bind.h"
#include "host/buffer.h"
#include "host/launcher.h"

namespace cwise {
namespace {

namespace ffi = xla::ffi;

const Kernel& FindKernel(const Op& op, const Operands& operands, std::size_t leaf,
                         const Buffer& result) {
  const Dtype dtype = DtypeOf(result);
  const std::size_t bytes = ElementBytes(dtype);
  const auto resolve = [&](Dtype wanted) { return wanted == kAnyDtype ? dtype : wanted; };
  for (const Kernel& kernel : op.kernels) {
    bool fits = kernel.result_bytes == bytes && resolve(kernel.result) == dtype;
    for (std::size_t k = 0; fits && k < op.arity(); ++k) {
      fits = resolve(kernel.operands[k]) == DtypeOf(operands.at(k, leaf));
    }
    if (fits) return kernel;
  }
  Reject("has no kernel for the dtypes of (", operands.Describe(leaf), ") -> ", result);
}

std::int64_t SizeAlong(const Buffer& buffer, std::size_t axis) {
  return axis < buffer.dimensions().size() ? buffer.dimensions()[axis] : 1;
}

void CheckBroadcast(const Op& op, const Operands& operands, std::size_t leaf,
                    const Buffer& result) {
  bool fits = true;
  for (std::size_t k = 0; k < op.arity(); ++k) {
    fits &= operands.at(k, leaf).dimensions().size() <= result.dimensions().size();
  }
  for (std::size_t axis = 0; axis < result.dimensions().size(); ++axis) {
    const std::int64_t size = result.dimensions()[axis];
    bool reached = size == 1;
    for (std::size_t k = 0; k < op.arity(); ++k) {
      const std::int64_t own = SizeAlong(operands.at(k, leaf), axis);
      fits &= own == size || own == 1;
      reached |= own == size;
    }
    fits &= reached;
  }
  if (!fits) Reject("operands (", operands.Describe(leaf), ") do not broadcast to ", result);
}

Operand MakeOperand(const void* data, Index repeat, Index count) {
  return {data, repeat, count, ~Index{0} / repeat};
}

Operand Describe(const void* data, const Buffer& buffer, const Buffer& result) {
  Index repeat = 1, count = 1;
  bool ended = false;
  for (std::size_t axis = result.dimensions().size(); axis-- > 0;) {
    const std::int64_t size = result.dimensions()[axis];
    if (size == 1) continue;
    if (SizeAlong(buffer, axis) == size) {
      if (ended) Reject("operand ", buffer, " broadcasts over an inner axis of ", result);
      count *= size;
    } else if (count == 1) {
      repeat *= size;
    } else {
      ended = true;
    }
  }
  return MakeOperand(data, repeat, count);
}

// Counts the operands of a select in bytes, if the choose traversal can take them.
bool ViewAsRowsOfBytes(std::vector<Operand>& operands, Index element_bytes) {
  Operand &cond = operands[0], &x = operands[1], &y = operands[2];
  const auto is_periodic = [](const Operand& branch) {
    return branch.repeat == 1 || branch.count == 1;
  };
  const bool has_rows = cond.repeat > 1 && cond.repeat * element_bytes >= kVectorBytes;
  if (!has_rows || !is_periodic(x) || !is_periodic(y)) return false;
  cond = MakeOperand(cond.data, cond.repeat * element_bytes, cond.count);
  x = MakeOperand(x.data, 1, x.count * element_bytes);
  y = MakeOperand(y.data, 1, y.count * element_bytes);
  return true;
}

void RunMap(const Op& op, cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
            std::int64_t shared) {
  const std::vector<Buffer> results = Results(rets);
  const Operands operands(args, op.arity(), results.size(), shared);

  Launcher launcher(results.size());
  std::vector<Operand> described(op.arity());
  for (std::size_t leaf = 0; leaf < results.size(); ++leaf) {
    const Buffer& result = results[leaf];
    const Kernel& kernel = FindKernel(op, operands, leaf, result);
    CheckBroadcast(op, operands, leaf, result);
    const Memory written(result);
    if (written.count() == 0) continue;

    const MapResult head = {written.AlignedData(), written.count()};
    bool in_place = false;
    for (std::size_t k = 0; k < op.arity(); ++k) {
      const Memory read(operands.at(k, leaf));
      written.CheckInPlaceOrApartFrom(read);
      described[k] = Describe(read.AlignedData(), operands.at(k, leaf), result);
      in_place |= described[k].data == head.data;
    }
    const Index bytes = head.size * kernel.result_bytes;
    const Index chunks = CeilDiv(bytes, kChunkBytes);
    if (op.by_rows != nullptr && ViewAsRowsOfBytes(described, kernel.result_bytes)) {
      launcher.Add(*op.by_rows, chunks, MapResult{head.data, bytes}, described, in_place);
    } else {
      launcher.Add(kernel, chunks, head, described, op.gated && in_place);
    }
  }
  launcher.Launch(stream);
}

}  // namespace

const Handler* BindMap(const Op& op) {
  return Bind(op, CallBinding().Attr<std::int64_t>("shared"), RunMap);
}

}  // namespace cwise
