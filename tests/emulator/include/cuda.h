// The part of CUDA's driver that the handlers use. cuda.cc has the definitions.
#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>

using CUmodule = struct CUmod_st*;
using CUfunction = struct CUfunc_st*;
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_LAUNCH_FAILED, CUDA_ERROR_UNSUPPORTED_PTX_VERSION };
enum CUlaunchAttributeID { CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION };

struct CUlaunchAttribute {
  CUlaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } value;
};

struct CUlaunchConfig {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  cudaStream_t hStream;
  CUlaunchAttribute* attrs;
  unsigned numAttrs;
};

extern "C" {
CUresult cuGetErrorString(CUresult, const char** text);
CUresult cuModuleLoadData(CUmodule* module, const void* image);
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name);
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**);
}

// The handlers must find these, even on a machine that has a real driver.
void* OpenEmulatedDriver();
#define dlopen(...) OpenEmulatedDriver()
