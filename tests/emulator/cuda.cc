// An H100's runtime and driver, as far as the handlers can tell. A kernel is a host function that
// takes its arguments by reference, and an image is the path of a shared library.

#include <cuda.h>
#undef dlopen

#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

#include "grid.h"
#include "stage.h"

namespace {

using Kernel = void (*)(const void*, const void*);

thread_local std::string last_error;
std::mutex mutex;
std::set<const void*> loaded;
std::map<std::string, std::string> substitutes;

// Loading a kernel waits for the whole device, and so may deadlock beside a collective.
void Load(const void* function) {
  const std::lock_guard lock(mutex);
  if (!emulator::initializing && loaded.count(function) == 0) {
    throw std::runtime_error("a kernel was loaded after the initialize stage");
  }
  loaded.insert(function);
}

void Launch(const void* function, unsigned blocks, unsigned threads, bool starts_early,
            const void* first_argument, const void* second_argument) {
  Load(function);
  emulator::RunGrid(blocks, threads, starts_early,
                    [&] { reinterpret_cast<Kernel>(function)(first_argument, second_argument); });
}

template <class Status, class Action>
Status Try(Action action) {
  try {
    action();
    return Status(0);
  } catch (const std::exception& error) {
    last_error = error.what();
    return Status(1);
  }
}

template <class Handle>
Handle Found(void* handle) {
  if (handle == nullptr) throw std::runtime_error(dlerror());
  return static_cast<Handle>(handle);
}

}  // namespace

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  attributes->ptxVersion = 90;
  return Try<cudaError_t>([&] { Load(function); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return Try<cudaError_t>([&] {
    Launch(function, config->gridDim.x, config->blockDim.x, config->numAttrs, arguments[0],
           nullptr);
  });
}

void* OpenEmulatedDriver() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(OpenEmulatedDriver), &self);
  return dlopen(self.dli_fname, RTLD_NOW);
}

extern "C" {

// Has a library stand for the PTX in a stored program.
void SubstituteImage(const char* image, const char* library) {
  const std::lock_guard lock(mutex);
  substitutes[image] = library;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = last_error.c_str();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const std::lock_guard lock(mutex);
  std::string path = static_cast<const char*>(image);
  if (substitutes.count(path) != 0) path = substitutes[path];
  if (path.find("\n.version ") != std::string::npos) {
    last_error = "the emulator runs no PTX";
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  }
  return Try<CUresult>([&] { *module = Found<CUmodule>(dlopen(path.c_str(), RTLD_NOW)); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Try<CUresult>([&] {
    *function = Found<CUfunction>(dlsym(module, name));
    Load(*function);
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  return Try<CUresult>([&] {
    Launch(function, config->gridDimX, config->blockDimX, config->numAttrs, arguments[0],
           arguments[1]);
  });
}

}  // extern "C"
