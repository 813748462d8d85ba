// Kernels that were compiled at run time, and reach us as an image.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace cwise {

class GeneratedKernel {
 public:
  // The kernel in a cubin or PTX image, which `digest` identifies. The first call
  // for an image loads it; it then stays for as long as the process lives.
  static const GeneratedKernel& Get(std::string_view digest, std::string_view image);

  // Loads the code on the current device, which a first launch would otherwise do.
  void Prepare() const;

  void Launch(unsigned blocks, unsigned threads, void** arguments, bool early,
              cudaStream_t stream) const;

 private:
  struct CUkern_st* kernel_;
};

}  // namespace cwise
