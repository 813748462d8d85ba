// Packs leaves into tables and launches them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "device/table.h"
#include "host/op.h"

namespace cwise {

inline Index CeilDiv(Index n, Index d) { return (n + d - 1) / d; }

// Every Table starts like this one, and fits in it.
using AnyTable = Table<unsigned, kMaxArgumentBytes / (2 * sizeof(unsigned))>;

// Leaves that share a kernel share a launch, for as long as its table has room.
class Launcher {
 public:
  explicit Launcher(std::size_t most_leaves) : most_leaves_(most_leaves) {}

  // Adds a leaf that is laid out as `head` and then `operands`. Most chunks of a
  // `sparse` leaf may turn out to need no work. For a tree of small leaves, the
  // host's time here is what the GPU waits for.
  template <class Head, class Item>
  void Add(const Kernel& kernel, Index chunks, const Head& head, const std::vector<Item>& operands,
           bool sparse = false) {
    if (chunks == 0) return;
    Queue& queue = QueueFor(kernel, sizeof(Head) + operands.size() * sizeof(Item));
    std::byte* leaf = &queue.leaves[queue.count * queue.leaf_bytes];
    std::memcpy(leaf, &head, sizeof(Head));
    Item* items = reinterpret_cast<Item*>(leaf + sizeof(Head));
    for (const Item& operand : operands) new (items++) Item(operand);
    queue.chunks[queue.count++] = chunks;
    queue.sparse |= sparse;
  }

  bool empty() const { return queues_.empty(); }

  // Calls launch(entry, table) for each table that the leaves fill.
  void ForEachTable(const std::function<void(const Entry&, AnyTable&)>& launch) const;

  // `followed` promises another launch of ours straight after, which may then start
  // early. XLA's kernels may not: nothing promises that they wait before they read.
  void Launch(cudaStream_t stream, bool followed = false) const;

 private:
  struct Queue {
    const Kernel* kernel;
    std::size_t leaf_bytes;
    std::unique_ptr<std::byte[]> leaves;
    std::unique_ptr<unsigned[]> chunks;
    std::size_t count = 0;
    bool sparse = false;
  };

  Queue& QueueFor(const Kernel& kernel, std::size_t leaf_bytes) {
    for (Queue& queue : queues_) {
      if (queue.kernel == &kernel) return queue;
    }
    return NewQueue(kernel, leaf_bytes);
  }

  Queue& NewQueue(const Kernel& kernel, std::size_t leaf_bytes);

  std::size_t most_leaves_;
  std::vector<Queue> queues_;
};

}  // namespace cwise
