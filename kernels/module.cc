// The Python module: the handlers, and the facts of the build.

#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>

#include "device/table.h"
#include "host/op.h"

namespace nb = nanobind;

NB_MODULE(_kernels, module) {
  nb::dict handlers;
  for (const cwise::Op* op : cwise::Ops()) {
    nb::dict stages;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(op->initialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(op->execute));
    handlers[op->name.c_str()] = stages;
  }
  module.attr("handlers") = handlers;

  // NVRTC gets the very headers that the handlers were compiled with.
  nb::dict headers;
#define CWISE_HEADER(name, text) headers[name] = text;
#include "device_headers.inc"
  module.attr("headers") = headers;

  // Python sizes scratch by the first, and its tests hold its own figures to the others.
  module.attr("least_part_bytes") = cwise::kMinPartBytes;
  module.attr("reduce_threads") = cwise::kReduceThreads;
  module.attr("argument_bytes") = cwise::kMaxArgumentBytes;

  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("cuda_version") = CUDART_VERSION;
  module.attr("architectures") = CWISE_ARCHITECTURES;
  module.def("driver_version", [] {
    int version = 0;  // Stays 0 without a driver.
    cudaDriverGetVersion(&version);
    return version;
  });
  module.def("has_time_limit", [] {
    int count = 0;  // Stays 0 without a driver.
    cudaGetDeviceCount(&count);
    for (int device = 0; device < count; ++device) {
      int is_limited = 0;
      cudaDeviceGetAttribute(&is_limited, cudaDevAttrKernelExecTimeout, device);
      if (is_limited) return true;
    }
    return false;
  });
}
