#include "host/launcher.h"

#include <algorithm>
#include <cstring>

#include "host/cuda.h"

namespace cwise {
namespace {

// Starting a block costs more than finding that a chunk needs no work, so a
// sparse launch gives a block several chunks, but keeps enough to fill the GPU.
unsigned SparseBlocks(unsigned chunks) {
  constexpr unsigned kEnoughBlocks = 4096;
  return std::max<unsigned>(CeilDiv(chunks, kWarpSize), std::min(chunks, kEnoughBlocks));
}

// The smallest table that holds `leaves`, or else the largest.
const Entry& EntryFor(const Kernel& kernel, std::size_t leaves) {
  for (const Entry& entry : kernel.entries) {
    if (entry.capacity >= leaves) return entry;
  }
  return kernel.entries.back();
}

}  // namespace

Launcher::Queue& Launcher::QueueFor(const Kernel& kernel) {
  for (Queue& queue : queues_) {
    if (queue.kernel == &kernel) return queue;
  }
  return queues_.emplace_back(Queue{&kernel, {}, {}, false});
}

void Launcher::Launch(cudaStream_t stream) const {
  for (const Queue& queue : queues_) {
    const std::size_t leaves = queue.chunks.size();
    const std::size_t leaf_bytes = queue.leaves.size() / leaves;
    for (std::size_t first = 0; first < leaves;) {
      const Entry& entry = EntryFor(*queue.kernel, leaves - first);
      const std::size_t count = std::min(entry.capacity, leaves - first);

      // Every Table starts like this one. Its leaves lie where the entry says.
      Table<unsigned, kMaxArgumentBytes / (2 * sizeof(unsigned))> table;
      table.count = count;
      table.chunks = 0;
      table.sparse = queue.sparse;
      for (std::size_t i = 0; i < count; ++i) {
        table.starts[i] = table.chunks;
        table.chunks += queue.chunks[first + i];
      }
      std::memcpy(reinterpret_cast<std::byte*>(&table) + entry.leaves_offset,
                  &queue.leaves[first * leaf_bytes], count * leaf_bytes);

      const unsigned blocks = queue.sparse ? SparseBlocks(table.chunks) : table.chunks;
      LaunchKernel(entry.function, blocks, entry.threads, &table, stream);
      first += count;
    }
  }
}

}  // namespace cwise
