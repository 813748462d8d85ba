#include "host/buffer.h"

namespace cwise {

namespace ffi = xla::ffi;

std::ostream& operator<<(std::ostream& out, const Buffer& buffer) {
  out << buffer.element_type() << '[';
  const char* separator = "";
  for (const std::int64_t size : buffer.dimensions()) {
    out << separator << size;
    separator = ",";
  }
  return out << ']';
}

std::size_t ElementBytes(Dtype dtype) {
  switch (dtype) {
    case XLA_FFI_DataType_PRED:
    case XLA_FFI_DataType_S8:
    case XLA_FFI_DataType_U8:
    case XLA_FFI_DataType_F8E3M4:
    case XLA_FFI_DataType_F8E4M3:
    case XLA_FFI_DataType_F8E4M3B11FNUZ:
    case XLA_FFI_DataType_F8E4M3FN:
    case XLA_FFI_DataType_F8E4M3FNUZ:
    case XLA_FFI_DataType_F8E5M2:
    case XLA_FFI_DataType_F8E5M2FNUZ:
    case XLA_FFI_DataType_F8E8M0FNU:
      return 1;
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      return 2;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32:
      return 4;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C64:
      return 8;
    case XLA_FFI_DataType_C128:
      return 16;
    default:
      Reject("XLA element type ", static_cast<int>(dtype), " is smaller than a byte, or unknown");
  }
}

std::vector<Buffer> Results(const ffi::RemainingRets& results) {
  if (results.empty()) Reject("got no results");
  std::vector<Buffer> buffers;
  buffers.reserve(results.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<Buffer>(i);
    if (result.has_error()) Reject(result.error().message());
    buffers.push_back(*result.value());
  }
  return buffers;
}

Operands::Operands(const ffi::RemainingArgs& args, std::size_t arity, std::size_t leaves,
                   std::uint64_t shared)
    : shared_(shared) {
  std::size_t expected = 0;
  for (std::size_t position = 0; position < arity; ++position) {
    starts_.push_back(expected);
    expected += shared >> position & 1 ? 1 : leaves;
  }
  if (args.size() != expected) Reject("takes ", expected, " operands here, got ", args.size());
  buffers_.reserve(expected);
  for (std::size_t i = 0; i < expected; ++i) {
    auto arg = args.get<Buffer>(i);
    if (arg.has_error()) Reject(arg.error().message());
    buffers_.push_back(arg.value());
  }
}

std::string Operands::Describe(std::size_t leaf) const {
  std::ostringstream text;
  for (std::size_t position = 0; position < starts_.size(); ++position) {
    text << (position == 0 ? "" : ", ") << at(position, leaf);
  }
  return text.str();
}

}  // namespace cwise
