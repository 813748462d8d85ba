#include "host/generated.h"

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <string>

#include "host/cuda.h"

namespace cwise {
namespace {

// The CUDA runtime cannot load images before 12.8. The driver is looked up and not
// linked, so that the module imports on a machine without one.
void* DriverSymbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = driver == nullptr ? nullptr : dlsym(driver, name);
  if (symbol == nullptr) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return symbol;
}

#define CWISE_DRIVER(name, ...)                                                          \
  do {                                                                                   \
    static const auto function = reinterpret_cast<decltype(&name)>(DriverSymbol(#name)); \
    CheckDriver(function(__VA_ARGS__), #name);                                           \
  } while (false)

void CheckDriver(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  reinterpret_cast<decltype(&cuGetErrorString)>(DriverSymbol("cuGetErrorString"))(status, &reason);
  std::string message = std::string(action) + " failed: " + (reason ? reason : "unknown error");
  if (status == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
    message +=
        ". The program has no machine code for this GPU, and its PTX comes from a newer NVRTC than "
        "the driver knows. Update the driver, or export the program again on a machine with this "
        "kind of GPU, or with an NVRTC that is no newer than this driver.";
  }
  throw std::runtime_error(message);
}

// A module belongs to the current device alone. A library would, with CUDA_MODULE_LOADING=EAGER,
// be loaded on every device, even on those that its machine code does not suit.
CUfunction Load(std::string_view image) {
  const std::string aligned_and_terminated(image);
  CUmodule module;
  CUfunction kernel;
  CWISE_DRIVER(cuModuleLoadData, &module, aligned_and_terminated.c_str());
  CWISE_DRIVER(cuModuleGetFunction, &kernel, module, "cwise_fused");
  return kernel;
}

}  // namespace

const GeneratedKernel& GeneratedKernel::Get(const xla::ffi::Dictionary& attributes) {
  const std::string card = "_" + std::to_string(ComputeCapability());
  const std::string suffix = attributes.contains("image" + card) ? card : "";
  const auto digest = Attribute<std::string_view>(attributes, "digest" + suffix);

  using ByDigest = std::map<std::string, GeneratedKernel, std::less<>>;
  static std::shared_mutex mutex;
  static auto& loaded = *new std::map<int, ByDigest>;
  const int device = CurrentDevice();
  {
    const std::shared_lock reading(mutex);
    if (const auto own = loaded.find(device); own != loaded.end()) {
      if (const auto found = own->second.find(digest); found != own->second.end()) {
        return found->second;
      }
    }
  }
  // Loading may wait for this device, and it for another whose thread needs the lock.
  GeneratedKernel kernel;
  kernel.function_ = Load(Attribute<std::string_view>(attributes, "image" + suffix));
  const std::unique_lock writing(mutex);
  return loaded[device].emplace(digest, kernel).first->second;
}

void GeneratedKernel::Launch(unsigned blocks, unsigned threads, bool early, cudaStream_t stream,
                             void* first_argument, void* second_argument) const {
  void* arguments[] = {first_argument, second_argument};
  CUlaunchAttribute attribute = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config = {blocks, 1, 1, threads, 1, 1, 0, stream, &attribute, early};
  CWISE_DRIVER(cuLaunchKernelEx, &config, function_, arguments, nullptr);
}

}  // namespace cwise
