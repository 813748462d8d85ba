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
  throw std::runtime_error(std::string(action) + " failed: " + (reason ? reason : "unknown error"));
}

}  // namespace

const GeneratedKernel& GeneratedKernel::Get(const xla::ffi::Dictionary& attributes) {
  const std::string card = "_" + std::to_string(ComputeCapability());
  const std::string suffix = attributes.contains("image" + card) ? card : "";
  const auto image = Attribute<std::string_view>(attributes, "image" + suffix);
  const auto digest = Attribute<std::string_view>(attributes, "digest" + suffix);

  static std::shared_mutex mutex;
  static auto& loaded = *new std::map<std::string, GeneratedKernel, std::less<>>;
  {
    const std::shared_lock reading(mutex);
    if (const auto found = loaded.find(digest); found != loaded.end()) return found->second;
  }
  const std::unique_lock writing(mutex);
  if (const auto found = loaded.find(digest); found != loaded.end()) return found->second;
  const std::string aligned_and_terminated(image);
  CUlibrary library;
  GeneratedKernel kernel;
  CWISE_DRIVER(cuLibraryLoadData, &library, aligned_and_terminated.c_str(), nullptr, nullptr, 0,
               nullptr, nullptr, 0);
  CWISE_DRIVER(cuLibraryGetKernel, &kernel.kernel_, library, "cwise_fused");
  return loaded.emplace(digest, kernel).first->second;
}

void GeneratedKernel::Prepare() const {
  CUfunction loaded;
  CWISE_DRIVER(cuKernelGetFunction, &loaded, kernel_);
}

void GeneratedKernel::Launch(unsigned blocks, unsigned threads, bool early, cudaStream_t stream,
                             void* first_argument, void* second_argument) const {
  void* arguments[] = {first_argument, second_argument};
  CUlaunchAttribute attribute = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config = {blocks, 1, 1, threads, 1, 1, 0, stream, &attribute, early};
  CWISE_DRIVER(cuLaunchKernelEx, &config, reinterpret_cast<CUfunction>(kernel_), arguments,
               nullptr);
}

}  // namespace cwise
