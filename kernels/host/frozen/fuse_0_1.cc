// Frozen, as is all of this folder: it reads a format that users have stored.
//
// The calls of `fuse` in programs that the first release exported. Their images were
// compiled for the layout below, so nothing in this file may change its meaning.
//
// The operands are each input's leaves, and then the scalars, which have one value
// or one for each leaf. The results are each output's leaves, then the totals, with
// one value for each leaf, and then scratch.

#include <algorithm>
#include <string_view>

#include "host/buffer.h"
#include "host/generated.h"
#include "host/launcher.h"

namespace cwise {

namespace ffi = xla::ffi;

namespace {

constexpr int kFusedThreads = 128;
constexpr int kMaxFusedScalars = 64;
constexpr int kMaxFusedTotals = 16;

// The kernel's first argument is a Table of these, each followed by pointers to the
// leaf's inputs and outputs.
struct FusedHead {
  Index size;
  Index index;  // Among the leaves of the call, which may take several launches.
};

// Its second argument.
struct FusedExtras {
  const void* scalars[kMaxFusedScalars];
  Index per_leaf;  // A bit for each scalar that is an array, with a value for each leaf.
  void* totals[kMaxFusedTotals];
  Index* scratch;
  bool finishing;  // The second launch, which combines the chunks' totals.
};

constexpr Index FusedArgumentBytes(Index capacity, Index arrays) {
  const Index leaf_bytes = sizeof(FusedHead) + arrays * sizeof(void*);
  return LeavesOffset(capacity) + capacity * leaf_bytes + sizeof(FusedExtras);
}

// What the code was compiled for. A string has a digit for each element size.
struct Code {
  std::string_view inputs, scalars, outputs, totals;
  std::int64_t leaves, capacity, chunk_size;
  bool awaits;  // Whether AwaitPreviousKernel was compiled to something.

  explicit Code(const ffi::Dictionary& attributes) {
    const auto read = [&](auto& field, std::string_view name) {
      field = Attribute<std::remove_reference_t<decltype(field)>>(attributes, name);
    };
    read(inputs, "inputs");
    read(scalars, "scalars");
    read(outputs, "outputs");
    read(totals, "totals");
    read(leaves, "leaves");
    read(capacity, "capacity");
    read(chunk_size, "chunk_size");
    read(awaits, "awaits");
    const Index arrays = inputs.size() + outputs.size();
    if (leaves < 1 || chunk_size < 1 || capacity < 1 || capacity > kMaxArgumentBytes ||
        arrays == 0 || scalars.size() > kMaxFusedScalars || totals.size() > kMaxFusedTotals ||
        FusedArgumentBytes(capacity, arrays) > kMaxArgumentBytes) {
      Reject("the attributes describe no kernel that could exist");
    }
  }
};

Memory Checked(const Buffer& buffer, char element_bytes, Index size) {
  return Memory(buffer).Holding(size, element_bytes - '0');
}

}  // namespace

void RunReleasedFuse(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
                     const ffi::Dictionary& attributes) {
  const Code code(attributes);
  const std::size_t leaves = code.leaves, inputs = code.inputs.size();
  const std::size_t outputs = code.outputs.size();
  const Operands operands(args, 1, inputs * leaves + code.scalars.size(), /*shared=*/0);
  const std::vector<Buffer> results = Results(rets);
  if (const std::size_t count = outputs * leaves + code.totals.size() + 1;
      results.size() != count) {
    Reject("takes ", count, " results here, got ", results.size());
  }

  // A leaf's outputs may take the place of its inputs. Nothing else may overlap.
  std::vector<Memory> scalars, totals_and_scratch, leaf_inputs;
  FusedExtras extras = {};
  for (std::size_t k = 0; k < code.scalars.size(); ++k) {
    const Buffer& scalar = operands.at(0, inputs * leaves + k);
    const bool per_leaf = scalar.dimensions().size() > 0;
    scalars.push_back(Checked(scalar, code.scalars[k], per_leaf ? leaves : 1));
    extras.scalars[k] = scalars.back().AlignedData();
    extras.per_leaf |= Index{per_leaf} << k;
  }
  for (std::size_t k = 0; k < code.totals.size(); ++k) {
    totals_and_scratch.push_back(Checked(results[outputs * leaves + k], code.totals[k], leaves));
    extras.totals[k] = totals_and_scratch.back().AlignedData();
  }
  const Memory scratch(results.back());
  totals_and_scratch.push_back(scratch);
  for (const Memory& result : totals_and_scratch) {
    for (const Memory& scalar : scalars) result.CheckApartFrom(scalar);
  }

  const std::size_t capacity = code.capacity;
  const Kernel kernel = {kAnyDtype, 0, {}, {{nullptr, 0, capacity, LeavesOffset(capacity)}}};
  Launcher launcher(leaves);
  std::vector<void*> arrays(inputs + outputs);
  Index all_chunks = 0;
  for (std::size_t leaf = 0; leaf < leaves; ++leaf) {
    const Index size = (inputs > 0 ? operands.at(0, leaf) : results[leaf]).element_count();
    leaf_inputs.clear();
    for (std::size_t k = 0; k < inputs; ++k) {
      const Memory input = Checked(operands.at(0, k * leaves + leaf), code.inputs[k], size);
      for (const Memory& result : totals_and_scratch) result.CheckApartFrom(input);
      arrays[k] = input.AlignedData();
      leaf_inputs.push_back(input);
    }
    for (std::size_t k = 0; k < outputs; ++k) {
      const Memory output = Checked(results[k * leaves + leaf], code.outputs[k], size);
      for (const Memory& input : leaf_inputs) output.CheckInPlaceOrApartFrom(input);
      for (const Memory& scalar : scalars) output.CheckApartFrom(scalar);
      arrays[inputs + k] = output.AlignedData();
    }
    // An empty leaf has totals too.
    const Index chunks = std::max<Index>(CeilDiv(size, code.chunk_size), 1);
    launcher.Add(kernel, chunks, FusedHead{size, leaf}, arrays);
    all_chunks += chunks;
  }
  const Index scratch_bytes = all_chunks * code.totals.size() * sizeof(*extras.scratch);
  if (scratch.bytes() < scratch_bytes) {
    Reject("needs ", scratch_bytes, " bytes of scratch, got ", results.back());
  }
  extras.scratch = static_cast<Index*>(scratch.AlignedData());

  const GeneratedKernel& generated = GeneratedKernel::Get(attributes);
  launcher.ForEachTable([&](const Entry&, AnyTable& table) {
    table.followed = !code.totals.empty();
    extras.finishing = false;
    generated.Launch(table.chunks, kFusedThreads, code.awaits, stream, &table, &extras);
    if (!code.totals.empty()) {
      table.followed = false;
      extras.finishing = true;
      generated.Launch(table.count, kFusedThreads, code.awaits, stream, &table, &extras);
    }
  });
}

}  // namespace cwise
