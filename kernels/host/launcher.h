// Packs leaves into tables and launches them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <vector>

#include "device/table.h"
#include "host/op.h"

namespace cwise {

inline Index CeilDiv(Index n, Index d) { return (n + d - 1) / d; }

// Leaves that share a kernel share a launch, for as long as its table has room.
class Launcher {
 public:
  // Adds a leaf that is laid out as `head` and then `operands`. Most chunks of
  // a `sparse` leaf may turn out to need no work.
  template <class Head, class Item>
  void Add(const Kernel& kernel, Index chunks, const Head& head, const std::vector<Item>& operands,
           bool sparse = false) {
    if (chunks == 0) return;
    Queue& queue = QueueFor(kernel);
    queue.Append(&head, sizeof(head));
    queue.Append(operands.data(), operands.size() * sizeof(Item));
    queue.chunks.push_back(chunks);
    queue.sparse |= sparse;
  }

  void Launch(cudaStream_t stream) const;

 private:
  struct Queue {
    const Kernel* kernel;
    std::vector<std::byte> leaves;
    std::vector<unsigned> chunks;
    bool sparse;

    void Append(const void* data, std::size_t size) {
      const auto* bytes = static_cast<const std::byte*>(data);
      leaves.insert(leaves.end(), bytes, bytes + size);
    }
  };

  Queue& QueueFor(const Kernel& kernel);

  std::vector<Queue> queues_;
};

}  // namespace cwise
