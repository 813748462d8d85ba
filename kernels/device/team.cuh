// The threads that work on one row of a loop: part of a warp, or a whole block.
#pragma once

namespace cwise {

template <int Size, int BlockSize, int SharedBytes>
class Team {
 public:
  static_assert(Size <= 32 || Size == BlockSize);

  __device__ void Wait() const {
    if constexpr (Size > 32) {
      __syncthreads();
    } else {
      __syncwarp(Members());
    }
  }

  // Afterwards, each block of the cluster sees what the others have stored in global memory.
  __device__ void WaitForTheCluster() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#else
    static_assert(Size < 0, "this GPU has no clusters");
#endif
  }

  // What the thread of the same warp has whose number differs in the bits of `distance`.
  template <class T>
  __device__ T Swap(T own, int distance) const {
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &own, sizeof(T));
#pragma unroll
    for (unsigned& word : words) word = __shfl_xor_sync(Members(), word, distance);
    memcpy(&own, words, sizeof(T));
    return own;
  }

  template <class T>
  __device__ T* Array(int start) const {
    return reinterpret_cast<T*>(Shared() + start);
  }

 private:
  // The teams of a warp start in different banks.
  struct alignas(16) Memory {
    char bytes[(SharedBytes + 127) / 128 * 128 + (Size < 32 ? 4 * Size : 16)];
  };

  __device__ static char* Shared() {
    __shared__ Memory memory[BlockSize / Size];
    return memory[threadIdx.x / Size].bytes;
  }

  __device__ static unsigned Members() {
    if constexpr (Size >= 32) {
      return ~0u;
    } else {
      return ((1u << Size) - 1) << (threadIdx.x % 32 / Size * Size);
    }
  }
};

}  // namespace cwise
