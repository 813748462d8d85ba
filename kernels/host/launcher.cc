#include "host/launcher.h"

#include <algorithm>
#include <cstring>

#include "host/cuda.h"

namespace cwise {
namespace {

// Starting a block costs more than finding that a chunk needs no work, so a
// sparse launch gives a block several chunks, but keeps enough to fill the GPU.
unsigned SparseGroup(unsigned chunks) {
  constexpr unsigned kEnoughBlocks = 4096, kLargestGroup = 8;
  return std::clamp(chunks / kEnoughBlocks, 1u, kLargestGroup);
}

// The smallest table that holds `leaves`, or else the largest.
const Entry& EntryFor(const Kernel& kernel, std::size_t leaves) {
  for (const Entry& entry : kernel.entries) {
    if (entry.capacity >= leaves) return entry;
  }
  return kernel.entries.back();
}

}  // namespace

Launcher::Queue& Launcher::NewQueue(const Kernel& kernel, std::size_t leaf_bytes) {
  Queue& queue = queues_.emplace_back(Queue{&kernel, leaf_bytes});
  queue.leaves.reset(new std::byte[most_leaves_ * leaf_bytes]);
  queue.chunks.reset(new unsigned[most_leaves_]);
  return queue;
}

void Launcher::ForEachTable(const std::function<void(const Entry&, AnyTable&)>& launch) const {
  for (const Queue& queue : queues_) {
    const std::size_t leaves = queue.count;
    const std::size_t leaf_bytes = queue.leaf_bytes;
    for (std::size_t first = 0; first < leaves;) {
      const Entry& entry = EntryFor(*queue.kernel, leaves - first);
      const std::size_t count = std::min(entry.capacity, leaves - first);

      AnyTable table;
      table.count = count;
      table.chunks = 0;
      for (std::size_t i = 0; i < count; ++i) {
        table.starts[i] = table.chunks;
        table.chunks += queue.chunks[first + i];
      }
      std::memcpy(reinterpret_cast<std::byte*>(&table) + entry.leaves_offset,
                  &queue.leaves[first * leaf_bytes], count * leaf_bytes);

      table.group = queue.sparse ? SparseGroup(table.chunks) : 0;
      launch(entry, table);
      first += count;
    }
  }
}

void Launcher::Launch(cudaStream_t stream, bool followed) const {
  ForEachTable([&](const Entry& entry, AnyTable& table) {
    table.followed = followed;
    const unsigned blocks = CeilDiv(table.chunks, std::max<unsigned>(table.group, 1));
    LaunchKernel(entry.function, blocks, entry.threads, &table, stream);
  });
}

}  // namespace cwise
