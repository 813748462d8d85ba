// Kernels that were compiled at run time, and reach us as an image.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "host/buffer.h"

struct CUfunc_st;

namespace cwise {

template <class T>
T Attribute(const xla::ffi::Dictionary& attributes, std::string_view name) {
  auto value = attributes.get<T>(name);
  if (value.has_error()) Reject(value.error().message());
  return value.value();
}

class GeneratedKernel {
 public:
  // The kernel in a call's `image`, a cubin or PTX that its `digest` identifies. The first
  // call on a device loads it there; it then stays for as long as the process lives.
  // A program for cards of several kinds has an `image_90` and a `digest_90`, say, for
  // each kind but the one that `image` serves.
  static const GeneratedKernel& Get(const xla::ffi::Dictionary& attributes);

  // A kernel may start `early` if it calls AwaitPreviousKernel.
  void Launch(unsigned blocks, unsigned threads, bool early, cudaStream_t stream,
              void* first_argument, void* second_argument = nullptr) const;

 private:
  CUfunc_st* function_;
};

// The calls in programs that the first release exported: see frozen/fuse_0_1.cc.
void RunReleasedFuse(cudaStream_t stream, xla::ffi::RemainingArgs args,
                     xla::ffi::RemainingRets rets, const xla::ffi::Dictionary& attributes);

}  // namespace cwise
