// The handler of every reduction.
//
// A call has one result for each leaf, or one for them all, and then scratch.
// A result has the leading axes of its operands; the other axes are summed. One
// pass sums the parts of long lines into the scratch and a second adds them up,
// which unlike atomic additions gives the same bits every time.

#include <algorithm>

#include "host/bind.h"
#include "host/buffer.h"
#include "host/launcher.h"

namespace cwise {
namespace {

namespace ffi = xla::ffi;

// One block sums a line up to this long sooner than a second pass could start.
constexpr Index kWholeLineBytes = 128 << 10;
// Enough to fill any GPU; more would only lengthen the second pass.
constexpr Index kMostParts = 4096;

// A complex number counts as two real ones.
Dtype RealDtype(Dtype dtype) {
  if (dtype == XLA_FFI_DataType_C64) return XLA_FFI_DataType_F32;
  if (dtype == XLA_FFI_DataType_C128) return XLA_FFI_DataType_F64;
  return dtype;
}

SumFormat FormatOf(const Buffer& sums) {
  switch (DtypeOf(sums)) {
    case XLA_FFI_DataType_F16:
      return SumFormat::kF16;
    case XLA_FFI_DataType_BF16:
      return SumFormat::kBF16;
    case XLA_FFI_DataType_F32:
      return SumFormat::kF32;
    case XLA_FFI_DataType_F64:
      return SumFormat::kF64;
    case XLA_FFI_DataType_PRED:
      return SumFormat::kIsZero;
    default:
      Reject("cannot write a sum to ", sums);
  }
}

const Kernel* FindKernel(const Op& op, Dtype operand, Dtype accumulator) {
  for (const Kernel& kernel : op.kernels) {
    if (kernel.operands.front() == operand && kernel.result == accumulator) return &kernel;
  }
  return nullptr;
}

// A leaf, seen as lines of real numbers.
struct Lines {
  const Kernel* kernel;
  Index lines;
  Index cols;
  Index element_bytes;
  Index parts = 1;
  Index part_size = cols;

  Index line_bytes() const { return cols * element_bytes; }
};

Lines CheckLeaf(const Op& op, const Operands& operands, std::size_t leaf, const Buffer& result,
                const Buffer& scratch) {
  const Buffer& first = operands.at(0, leaf);
  for (std::size_t k = 1; k < op.arity(); ++k) {
    const Buffer& other = operands.at(k, leaf);
    if (DtypeOf(other) != DtypeOf(first) || !(other.dimensions() == first.dimensions())) {
      Reject("operands (", operands.Describe(leaf), ") differ in shape or dtype");
    }
  }
  const auto kept = result.dimensions();
  const auto all = first.dimensions();
  if (kept.size() > all.size() || !std::equal(kept.begin(), kept.end(), all.begin())) {
    Reject("result ", result, " does not have the leading axes of ", first);
  }
  const Dtype real = RealDtype(DtypeOf(first));
  const Kernel* kernel = FindKernel(op, real, DtypeOf(scratch));
  if (kernel == nullptr) Reject("has no kernel that sums ", first, " in scratch ", scratch);

  Index cols = real == DtypeOf(first) ? 1 : 2;
  for (std::size_t axis = kept.size(); axis < all.size(); ++axis) cols *= all[axis];
  return {kernel, result.element_count(), cols, ElementBytes(real)};
}

// Adds to a pass the sums of the parts of a leaf, which go to `sums`.
void AddLeaf(Launcher& pass, const Lines& leaf, const std::vector<const void*>& data, void* sums,
             Index stride, SumFormat format) {
  const Index round = kReduceUnroll * kVectorBytes;  // What a thread reads at once.
  Reduction job = {sums, leaf.lines, leaf.cols, unsigned(stride), unsigned(leaf.parts)};
  job.part_size = leaf.part_size;
  job.format = format;
  // Short lines get half a round for each thread, so that a load takes more adjacent bytes.
  const Index least_threads = std::clamp<Index>(2 * leaf.line_bytes() / round, 1, 4);
  const Index threads = std::clamp<Index>(leaf.line_bytes() / round, least_threads, kReduceThreads);
  job.log2_team = 63 - __builtin_clzll(threads);
  const Index team = Index{1} << job.log2_team;
  pass.Add(*leaf.kernel, CeilDiv(leaf.lines * leaf.parts * team, kReduceThreads), job, data);
}

// Cuts long lines into parts. Returns how many partial sums that makes.
Index CutIntoParts(std::vector<Lines>& leaves, bool joined) {
  Index bytes = 0;
  for (const Lines& leaf : leaves) bytes += leaf.lines * leaf.line_bytes();
  const Index part_bytes = kMinPartBytes * std::max<Index>(1, bytes / (kMinPartBytes * kMostParts));
  Index partials = 0;
  for (Lines& leaf : leaves) {
    if (leaf.line_bytes() > (joined ? part_bytes : kWholeLineBytes)) {
      leaf.parts = CeilDiv(leaf.line_bytes(), part_bytes);
      leaf.part_size = part_bytes / leaf.element_bytes;
    }
    if (joined || leaf.parts > 1) partials += leaf.lines * leaf.parts;
  }
  return partials;
}

void RunReduce(const Op& op, cudaStream_t stream, ffi::RemainingArgs args,
               ffi::RemainingRets rets) {
  std::vector<Buffer> results = Results(rets);
  const Buffer scratch = results.back();
  results.pop_back();
  const std::size_t count = std::max<std::size_t>(args.size() / op.arity(), 1);
  const Operands operands(args, op.arity(), count, /*shared=*/0);
  if (results.size() != 1 && results.size() != count) {
    Reject("takes 1 or ", count, " results and then scratch, got ", rets.size(), " buffers");
  }
  const bool joined = results.size() < count;  // All leaves add up to one result.

  std::vector<Lines> leaves;
  leaves.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    leaves.push_back(CheckLeaf(op, operands, i, results[joined ? 0 : i], scratch));
  }
  const Index partials = CutIntoParts(leaves, joined);
  if (partials > scratch.element_count()) {
    Reject("needs scratch for ", partials, " sums, got ", scratch);
  }

  Launcher first_pass(count), second_pass(results.size());
  const Kernel* adder = FindKernel(SumOp(), DtypeOf(scratch), DtypeOf(scratch));
  const auto add_up = [&](const void* partials, Index parts, const Buffer& result) {
    const Lines lines = {adder, result.element_count(), parts, adder->result_bytes};
    AddLeaf(second_pass, lines, {partials}, result.untyped_data(), 1, FormatOf(result));
  };
  auto* next = static_cast<std::byte*>(scratch.untyped_data());
  const Index joined_parts = partials / std::max<Index>(leaves.front().lines, 1);
  if (joined) add_up(next, joined_parts, results.front());

  std::vector<const void*> data(op.arity());
  const Memory in_scratch(scratch);
  const SumFormat partial = FormatOf(scratch);
  for (std::size_t i = 0; i < count; ++i) {
    const Lines& leaf = leaves[i];
    const Memory in_result(results[joined ? 0 : i]);
    for (std::size_t k = 0; k < op.arity(); ++k) {
      const Memory read(operands.at(k, i));
      in_result.CheckApartFrom(read);
      in_scratch.CheckApartFrom(read);
      data[k] = read.AlignedData();
    }
    if (joined) {  // A line of the scratch holds that line's parts from every leaf.
      AddLeaf(first_pass, leaf, data, next, joined_parts, partial);
      next += leaf.parts * adder->result_bytes;
    } else if (leaf.parts > 1) {
      AddLeaf(first_pass, leaf, data, next, leaf.parts, partial);
      add_up(next, leaf.parts, results[i]);
      next += leaf.lines * leaf.parts * adder->result_bytes;
    } else {
      AddLeaf(first_pass, leaf, data, results[i].untyped_data(), 1, FormatOf(results[i]));
    }
  }
  first_pass.Launch(stream, /*followed=*/!second_pass.empty());
  second_pass.Launch(stream);
}

}  // namespace

const Handler* BindReduce(const Op& op) { return Bind(op, CallBinding(), RunReduce); }

}  // namespace cwise
