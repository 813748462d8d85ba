// Each thread of a block is a fibre. A warp runs as far ahead of the others as the kernel's
// barriers let it, and the order of warps and blocks varies, so that a missing barrier or a
// dependency between blocks changes the result.

#include "grid.h"

#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <utility>
#include <vector>

#include "device.h"

namespace emulator {

Position thread, block;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 256 << 10;

enum class Waits { kForWarp, kForBlock, kForCluster, kForNextBlock };

// For __builtin_setjmp, which unlike swapcontext makes no system call. Functions that jump
// are `noipa`, or their callers would expect registers to survive.
using Resume = void* [5];

struct Fibre {
  Resume resume;
  Waits waits;
  unsigned members, exchanges;
  bool awaited;
  std::unique_ptr<char[]> stack;
};

Fibre fibres[kMostThreads];
Resume scheduler;
const std::function<void()>* current_kernel;
char *shared_begin, *shared_end;

// A block that waits for the others of its cluster.
struct Suspended {
  unsigned number;
  std::vector<Fibre> threads;
  std::vector<char> shared;
};
std::vector<Suspended> suspended;

[[gnu::noipa]] void JumpTo(Resume resume) { __builtin_longjmp(resume, 1); }

[[gnu::noipa]] void Wait(Waits waits) {
  fibres[thread.x].waits = waits;
  if (__builtin_setjmp(fibres[thread.x].resume) == 0) JumpTo(scheduler);
}

void RunKernelsForever() {
  for (;; Wait(Waits::kForNextBlock)) (*current_kernel)();
}

[[gnu::noipa]] void Start(Fibre& fibre) {
  fibre.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibre.stack.get(), 0, kStackBytes};
  makecontext(&context, RunKernelsForever, 0);
  setcontext(&context);
}

[[gnu::noipa]] Waits RunThread(unsigned index) {
  thread.x = index;
  if (__builtin_setjmp(scheduler) == 0) {
    Fibre& fibre = fibres[thread.x];
    fibre.stack ? JumpTo(fibre.resume) : Start(fibre);
  }
  return fibres[thread.x].waits;
}

// Runs a thread, and those after it that it meets, until they need the block. Returns how many.
unsigned RunTeam(unsigned first) {
  for (unsigned size = 1;;) {
    const Waits waits = RunThread(first);
    const unsigned members = fibres[first].members;
    if (waits == Waits::kForWarp) size = __builtin_popcount(members);
    if (waits == Waits::kForWarp && members != (~0u >> (kWarp - size)) << first % kWarp) {
      throw std::runtime_error("a thread waits for one that has left");
    }
    for (unsigned other = first + 1; other < first + size; ++other) {
      if (RunThread(other) != waits ||
          (waits == Waits::kForWarp && fibres[other].members != members)) {
        throw std::runtime_error("the threads of a warp reached different barriers");
      }
    }
    if (waits != Waits::kForWarp) return size;
  }
}

Waits RunWarp(unsigned warp) {
  const unsigned first = warp * kWarp;
  for (unsigned next = first; next < first + kWarp;) {
    const unsigned size = RunTeam(next);
    if (fibres[next].waits != fibres[first].waits) {
      throw std::runtime_error("the threads of a warp reached different barriers");
    }
    next += size;
  }
  return fibres[first].waits;
}

void RunBlock(unsigned warps, bool backwards) {
  for (Waits first = Waits::kForBlock; first == Waits::kForBlock;) {
    for (unsigned i = 0; i < warps; ++i) {
      const Waits own = RunWarp(backwards ? warps - 1 - i : i);
      if (i == 0) first = own;
      if (own != first) throw std::runtime_error("a warp missed __syncthreads");
    }
  }
  if (fibres[0].waits == Waits::kForCluster) {
    suspended.push_back({block.x, std::vector<Fibre>(warps * kWarp), {shared_begin, shared_end}});
    std::swap_ranges(fibres, fibres + warps * kWarp, suspended.back().threads.begin());
    for (unsigned i = 0; i < warps * kWarp; ++i) fibres[i].waits = Waits::kForNextBlock;
  }
}

// Each round takes every block to its next barrier, in the opposite order to the last round.
void FinishClusters(unsigned warps) {
  while (!suspended.empty()) {
    std::vector<Suspended> round = std::exchange(suspended, {});
    for (auto next = round.rbegin(); next != round.rend(); ++next) {
      block.x = next->number;
      std::swap_ranges(next->threads.begin(), next->threads.end(), fibres);
      std::copy(next->shared.begin(), next->shared.end(), shared_begin);
      RunBlock(warps, block.x % 2);
    }
  }
}

// XLA's CPU threads flush subnormal numbers to zero, and a GPU does not.
struct DefaultFloats {
  std::fenv_t saved;
  DefaultFloats() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&saved); }
};

}  // namespace

void SyncBlock() { Wait(Waits::kForBlock); }

void SyncCluster() { Wait(Waits::kForCluster); }

void UseShared(void* memory, unsigned bytes) {
  shared_begin = static_cast<char*>(memory);
  shared_end = shared_begin + bytes;
}

const unsigned long long* ExchangeInWarp(unsigned members, unsigned long long value) {
  // Two sets, since a thread may give its next value before another has read this one.
  static unsigned long long values[2][kWarp];
  unsigned long long* own = values[fibres[thread.x].exchanges++ % 2];
  own[thread.x % kWarp] = value;
  fibres[thread.x].members = members;
  Wait(Waits::kForWarp);
  return own;
}

void AwaitPreviousKernel() { fibres[thread.x].awaited = true; }

void RunGrid(unsigned blocks, unsigned threads, bool starts_early,
             const std::function<void()>& kernel) {
  if (blocks == 0 || blocks >= 1u << 31 || threads > kMostThreads || threads % kWarp != 0) {
    throw std::runtime_error("invalid configuration argument");
  }
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  const DefaultFloats default_floats;
  current_kernel = &kernel;
  suspended.clear();
  UseShared(nullptr, 0);
  for (Fibre& fibre : fibres) {
    if (fibre.waits != Waits::kForNextBlock) fibre.stack.reset();  // The last grid failed.
    fibre.exchanges = 0;
    fibre.awaited = false;
  }
  for (unsigned parity : {0, 1}) {
    for (block.x = parity; block.x < blocks; block.x += 2) RunBlock(threads / kWarp, parity);
  }
  FinishClusters(threads / kWarp);
  if (starts_early && !fibres[0].awaited) {
    throw std::runtime_error("the kernel may start early, but does not await the one before it");
  }
}

}  // namespace emulator
