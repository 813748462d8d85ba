// Offers the real handlers to XLA's CPU back end, which has no stream and no initialize stage.
//
// A handler works on copies of the buffers, each in a block of its own. So a stray write shows, as
// does an element of a result that nobody wrote, and AddressSanitizer sees the end of every buffer.

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "host/op.h"
#include "stage.h"
#include "xla/ffi/api/ffi.h"

namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kGuardBytes = 0;
#else
constexpr std::size_t kGuardBytes = 256;
#endif
// What results start as. The first is a NaN.
constexpr char kPoison = '\xff', kOtherPoison = '\x5a';

// If not negative, the first result lies this many bytes into the first operand.
int overlap = -1;

class Block {
 public:
  Block(const XLA_FFI_Buffer& buffer, char poison)
      : original_(static_cast<char*>(buffer.data)),
        size_(Bytes(buffer)),
        poison_(poison),
        memory_(size_ + 2 * kGuardBytes, poison) {}

  static std::size_t Bytes(const XLA_FFI_Buffer& buffer) {
    const bool is_packed = buffer.dtype == XLA_FFI_DataType_S4;
    return is_packed ? 0 : xla::ffi::AnyBuffer(&buffer).size_bytes();
  }

  char* AsOperand() { return std::copy_n(original_, size_, data()) - size_; }

  char* AsResult() {
    is_result_ = true;
    return data();
  }

  // Whether nothing but a result has changed.
  bool IsIntact() {
    const auto is_guard = [&](char* at) {
      return std::count(at, at + kGuardBytes, poison_) == kGuardBytes;
    };
    return is_guard(memory_.data()) && is_guard(data() + size_) &&
           (is_result_ || std::equal(original_, original_ + size_, data()));
  }

  void HandBack() {
    if (is_result_) std::copy_n(data(), size_, original_);
  }

 private:
  char* data() { return memory_.data() + kGuardBytes; }

  char* original_;
  std::size_t size_;
  char poison_;
  std::vector<char> memory_;
  bool is_result_ = false;
};

XLA_FFI_Error* NoStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = nullptr;
  return nullptr;
}

XLA_FFI_Error* RunStages(const cwise::Op& op, XLA_FFI_CallFrame frame) {
  XLA_FFI_Api api = *frame.api;
  api.XLA_FFI_Stream_Get = NoStream;
  frame.api = &api;

  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  emulator::initializing = true;
  XLA_FFI_Error* error = op.initialize(&frame);
  emulator::initializing = false;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  return error != nullptr ? error : op.execute(&frame);
}

// An element of a result, by their positions.
using Element = std::pair<std::int64_t, std::size_t>;

// One run of a handler, on copies of a call's buffers.
class Run {
 public:
  Run(const XLA_FFI_CallFrame& frame, char poison)
      : frame_(frame), poison_(poison), buffers_(frame.args.size + frame.rets.size) {
    for (XLA_FFI_Buffer& buffer : buffers_) {
      const std::int64_t i = pointers_.size(), result = i - frame.args.size;
      void* original = result < 0 ? frame.args.args[i] : frame.rets.rets[result];
      buffer = *static_cast<XLA_FFI_Buffer*>(original);
      const std::pair place(buffer.data, Block::Bytes(buffer));
      Block& block = blocks_.try_emplace(place, buffer, poison).first->second;
      buffer.data = result < 0 ? block.AsOperand() : block.AsResult();
      if (result == 0 && overlap >= 0) buffer.data = static_cast<char*>(buffers_[0].data) + overlap;
      pointers_.push_back(&buffer);
    }
    frame_.args.args = pointers_.data();
    frame_.rets.rets = pointers_.data() + frame.args.size;
  }

  XLA_FFI_Error* Execute(const cwise::Op& op) { return RunStages(op, frame_); }

  bool IsIntact() {
    return std::all_of(blocks_.begin(), blocks_.end(), [](auto& x) { return x.second.IsIntact(); });
  }

  void HandBack() {
    for (auto& [_, block] : blocks_) block.HandBack();
  }

  // The elements that hold the poison, in all the results but the scratch.
  std::vector<Element> Poisoned(std::int64_t scratch) const {
    std::vector<Element> found;
    for (std::int64_t result = 0; result < frame_.rets.size; ++result) {
      const XLA_FFI_Buffer& buffer = buffers_[frame_.args.size + result];
      const std::size_t bytes = result == scratch ? 0 : Block::Bytes(buffer);
      const std::size_t width = xla::ffi::ByteWidth(xla::ffi::DataType(buffer.dtype));
      const char* data = static_cast<const char*>(buffer.data);
      for (std::size_t at = 0; at < bytes; at += width) {
        const bool is_poison =
            data[at] == poison_ && std::count(data + at, data + at + width, poison_) == width;
        if (is_poison) found.emplace_back(result, at / width);
      }
    }
    return found;
  }

 private:
  XLA_FFI_CallFrame frame_;
  char poison_;
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<void*> pointers_;
  std::map<std::pair<void*, std::size_t>, Block> blocks_;  // Buffers that XLA aliases share one.
};

// The result that a handler may leave unwritten, or -1.
std::int64_t ScratchOf(const cwise::Op& op, const XLA_FFI_CallFrame& frame) {
  static const std::set<std::string> kEndInScratch = {"all_finite", "dot",  "fuse",
                                                      "l2_loss",    "norm", "sum"};
  const xla::ffi::Dictionary attributes(&frame.attrs);
  if (!attributes.contains("words")) return kEndInScratch.count(op.name) ? frame.rets.size - 1 : -1;

  // A generated call has it, if at all, as the last result that belongs to no leaf.
  const auto leaves = attributes.get<std::string_view>("leaves");
  std::vector<std::uint32_t> counts(leaves->size() / sizeof(std::uint32_t));
  std::copy_n(leaves->data(), leaves->size(), reinterpret_cast<char*>(counts.data()));
  std::int64_t last_shared = frame.rets.size - 1;
  for (std::size_t i = 1; i < counts.size(); i += 2) last_shared -= counts[i];
  if (last_shared < 0) return -1;
  const auto* buffer = static_cast<XLA_FFI_Buffer*>(frame.rets.rets[last_shared]);
  return buffer->dtype == XLA_FFI_DataType_U8 ? last_shared : -1;
}

XLA_FFI_Error* Call(const cwise::Op& op, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return op.execute(frame);
  }
  const auto fail = [&](const std::string& fault) {
    return xla::ffi::internal::CreateError(frame->api, xla::ffi::Error::Internal(op.name + fault));
  };

  Run run(*frame, kPoison);
  if (XLA_FFI_Error* error = run.Execute(op)) {
    run.HandBack();
    return error;
  }
  if (!run.IsIntact()) return fail(" wrote outside its results");

  // The poison may be the right value, but two different ones cannot both be.
  const std::int64_t scratch = ScratchOf(op, *frame);
  if (const auto suspects = run.Poisoned(scratch); !suspects.empty()) {
    Run again(*frame, kOtherPoison);
    if (XLA_FFI_Error* error = again.Execute(op)) return error;
    for (const Element& element : again.Poisoned(scratch)) {
      if (std::binary_search(suspects.begin(), suspects.end(), element)) {
        return fail(" did not write element " + std::to_string(element.second) + " of result " +
                    std::to_string(element.first));
      }
    }
  }
  run.HandBack();
  return nullptr;
}

// XLA takes a bare function pointer for each target.
template <std::size_t... Index>
constexpr auto MakeHandlers(std::index_sequence<Index...>) {
  return std::array<XLA_FFI_Handler*, sizeof...(Index)>{
      [](XLA_FFI_CallFrame* frame) { return Call(*cwise::Ops()[Index], frame); }...};
}

}  // namespace

extern "C" {

int TargetCount() { return cwise::Ops().size(); }
const char* TargetName(int index) { return cwise::Ops()[index]->name.c_str(); }
XLA_FFI_Handler* TargetHandler(int index) {
  return MakeHandlers(std::make_index_sequence<64>()).at(index);
}
void SetOverlap(int bytes) { overlap = bytes; }

}  // extern "C"
