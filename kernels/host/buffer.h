// XLA's buffers, and the checks that every handler makes on them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "device/table.h"
#include "host/op.h"
#include "xla/ffi/api/ffi.h"

namespace cwise {

using Buffer = xla::ffi::AnyBuffer;

// Prints as F32[2,3].
std::ostream& operator<<(std::ostream& out, const Buffer& buffer);

// A handler's error about its arguments. Handlers launch nothing until every
// check has passed.
template <class... Part>
[[noreturn, gnu::cold, gnu::noinline]] void Reject(const Part&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

inline Dtype DtypeOf(const Buffer& buffer) { return static_cast<Dtype>(buffer.element_type()); }

// Rejects dtypes that are packed several to a byte, or unknown.
inline std::size_t ElementBytes(Dtype dtype) {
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

// A buffer's memory. It is worked out once, since the GPU may be waiting for the
// handler, and the buffers of a leaf are compared in pairs.
class Memory {
 public:
  explicit Memory(const Buffer& buffer)
      : buffer_(&buffer),
        begin_(reinterpret_cast<std::uintptr_t>(buffer.untyped_data())),
        count_(buffer.element_count()),
        bytes_(count_ * ElementBytes(DtypeOf(buffer))) {}

  Index count() const { return count_; }
  Index bytes() const { return bytes_; }

  // Generated code knows only the size of its elements.
  const Memory& Holding(Index count, Index element_bytes) const {
    if (count_ != count || bytes_ != count * element_bytes) {
      Reject("buffer ", *buffer_, " does not hold ", count, " elements of ", element_bytes,
             " bytes");
    }
    return *this;
  }

  // The traversals read and write whole vectors.
  void* AlignedData() const {
    if (begin_ % kVectorBytes != 0 && count_ > 1) {
      Reject("buffer ", *buffer_, " is not aligned to ", kVectorBytes, " bytes");
    }
    return buffer_->untyped_data();
  }

  // Blocks run in any order, so one would overwrite what another has yet to read.
  void CheckApartFrom(const Memory& operand) const {
    if (Overlaps(operand)) Reject("result ", *buffer_, " overlaps operand ", *operand.buffer_);
  }

  // In place, each element is read by the thread that then writes it.
  void CheckInPlaceOrApartFrom(const Memory& operand) const {
    const bool in_place =
        begin_ == operand.begin_ && bytes_ == operand.bytes_ && count_ == operand.count_;
    if (!in_place) CheckApartFrom(operand);
  }

 private:
  bool Overlaps(const Memory& other) const {
    return std::max(begin_, other.begin_) < std::min(begin_ + bytes_, other.begin_ + other.bytes_);
  }

  const Buffer* buffer_;
  Index begin_, count_, bytes_;
};

std::vector<Buffer> Results(const xla::ffi::RemainingRets& results);

// A call's operands: all the leaves of the op's first operand, then all those
// of its second, and so on. An operand whose bit is set in `shared` has a single
// buffer that serves every leaf.
class Operands {
 public:
  Operands(const xla::ffi::RemainingArgs& args, std::size_t arity, std::size_t leaves,
           std::uint64_t shared);

  const Buffer& at(std::size_t position, std::size_t leaf) const {
    return buffers_[starts_[position] + (shared_ >> position & 1 ? 0 : leaf)];
  }

  // The operands of one leaf, for a message.
  std::string Describe(std::size_t leaf) const;

 private:
  std::vector<Buffer> buffers_;
  std::vector<std::size_t> starts_;
  std::uint64_t shared_;
};

}  // namespace cwise
