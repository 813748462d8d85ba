// The handler of generated kernels. The call's attributes hold the code and all of its
// arguments but for addresses, so the handler serves any layout. Lists are packed in strings.
//
//   words           The argument of each launch, end to end.
//   patches         For each word: n to add the address of buffer n - 1, -n to add its number
//                   of elements, or 0. Buffers count through the operands and then the results.
//   launches        For each, its blocks and its number of words.
//   threads         Those of a block.
//   argument_words  What the kernel takes. A launch may fill fewer.
//   awaits          Whether AwaitPreviousKernel was compiled to something.
//   counts          Each buffer's number of elements, or -n for as many as buffer n - 1 has.
//   element_bytes   Their size.
//   leaves          For each, its numbers of operands and results. The buffers that all leaves
//                   share come before theirs.

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "host/bind.h"
#include "host/buffer.h"
#include "host/generated.h"

namespace cwise {
namespace {

namespace ffi = xla::ffi;

struct Launch {
  std::uint32_t blocks, words;
};

struct Leaf {
  std::uint32_t operands, results;
};

template <class T>
std::vector<T> List(const ffi::Dictionary& attributes, std::string_view name) {
  const auto bytes = Attribute<std::string_view>(attributes, name);
  std::vector<T> items(bytes.size() / sizeof(T));
  std::copy_n(bytes.data(), items.size() * sizeof(T), reinterpret_cast<char*>(items.data()));
  return items;
}

void Require(bool is_consistent) {
  if (!is_consistent) Reject("the attributes describe no kernel that could exist");
}

void CheckSizes(const std::vector<Memory>& buffers, const ffi::Dictionary& attributes) {
  const auto counts = List<std::int64_t>(attributes, "counts");
  const auto element_bytes = List<std::uint8_t>(attributes, "element_bytes");
  Require(counts.size() == element_bytes.size());
  if (buffers.size() != counts.size()) {
    Reject("takes ", counts.size(), " operands and results here, got ", buffers.size());
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Index count = counts[i] < 0 ? buffers.at(-1 - counts[i]).count() : counts[i];
    buffers[i].Holding(count, element_bytes[i]);
  }
}

// A leaf's results may take the place of its own operands. Nothing else may overlap.
void CheckOverlaps(const std::vector<Memory>& buffers, std::size_t operands,
                   const std::vector<Leaf>& leaves) {
  std::size_t shared_operands = operands, shared_results = buffers.size() - operands;
  for (const Leaf& leaf : leaves) {
    Require(leaf.operands <= shared_operands && leaf.results <= shared_results);
    shared_operands -= leaf.operands;
    shared_results -= leaf.results;
  }
  const Memory *result = buffers.data() + operands, *own = buffers.data() + shared_operands;
  for (std::size_t r = 0; r < shared_results; ++r, ++result) {
    for (std::size_t k = 0; k < operands; ++k) result->CheckApartFrom(buffers[k]);
  }
  for (const Leaf& leaf : leaves) {
    for (std::size_t r = 0; r < leaf.results; ++r, ++result) {
      for (std::size_t k = 0; k < shared_operands; ++k) result->CheckApartFrom(buffers[k]);
      for (std::size_t k = 0; k < leaf.operands; ++k) result->CheckInPlaceOrApartFrom(own[k]);
    }
    own += leaf.operands;
  }
}

std::vector<Index> PatchedWords(const std::vector<Memory>& buffers,
                                const ffi::Dictionary& attributes) {
  auto words = List<Index>(attributes, "words");
  const auto patches = List<std::int32_t>(attributes, "patches");
  Require(words.size() == patches.size());
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (patches[i] > 0) {
      words[i] += reinterpret_cast<Index>(buffers.at(patches[i] - 1).AlignedData());
    } else if (patches[i] < 0) {
      words[i] += buffers.at(-1 - patches[i]).count();
    }
  }
  return words;
}

void Load(const Op&, cudaStream_t, ffi::RemainingArgs, ffi::RemainingRets,
          ffi::Dictionary attributes) {
  GeneratedKernel::Get(attributes);
}

void RunFused(const Op&, cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
              ffi::Dictionary attributes) {
  // Those who export must allow each target by its name, so a new name would break their code.
  if (!attributes.contains("words")) return RunReleasedFuse(stream, args, rets, attributes);

  const Operands operands(args, 1, args.size(), /*shared=*/0);
  const std::vector<Buffer> results = Results(rets);
  std::vector<Memory> buffers;
  buffers.reserve(args.size() + results.size());
  for (std::size_t i = 0; i < args.size(); ++i) buffers.emplace_back(operands.at(0, i));
  for (const Buffer& result : results) buffers.emplace_back(result);
  CheckSizes(buffers, attributes);
  CheckOverlaps(buffers, args.size(), List<Leaf>(attributes, "leaves"));

  std::vector<Index> words = PatchedWords(buffers, attributes);
  const auto launches = List<Launch>(attributes, "launches");
  const Index argument_words = Attribute<std::int64_t>(attributes, "argument_words");
  Index all_words = 0;
  for (const Launch& launch : launches) all_words += launch.words;
  Require(all_words == words.size() && argument_words <= kMaxArgumentBytes / sizeof(Index));
  words.resize(all_words + argument_words);  // The driver copies a whole argument.

  const GeneratedKernel& kernel = GeneratedKernel::Get(attributes);
  const auto threads = Attribute<std::int64_t>(attributes, "threads");
  const bool awaits = Attribute<bool>(attributes, "awaits");
  Index* argument = words.data();
  for (const Launch& launch : launches) {
    kernel.Launch(launch.blocks, threads, awaits, stream, argument);
    argument += launch.words;
  }
}

const Op& DefineFused() {
  static Op op = {"fuse"};
  op.initialize = [](XLA_FFI_CallFrame* frame) {
    static const Handler* handler =
        Bind(op, CallBinding<ffi::ExecutionStage::kInitialize>().Attrs(), Load);
    return handler->Call(frame);
  };
  op.execute = [](XLA_FFI_CallFrame* frame) {
    static const Handler* handler = Bind(op, CallBinding().Attrs(), RunFused);
    return handler->Call(frame);
  };
  Ops().push_back(&op);
  return op;
}

const Op& kFused = DefineFused();

}  // namespace
}  // namespace cwise
