cmake_minimum_required(VERSION 3.24...4.1)
project(jax_cwise LANGUAGES NONE)

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "nvcc was not found: jax_cwise will run on its jnp lowering")
  return()
endif()

# Machine code for the common cards, and PTX for the driver to compile for others.
set(CMAKE_CUDA_ARCHITECTURES "75-real;80-real;90;100-real;120-real"
    CACHE STRING "The compute capabilities to compile the kernels for")
enable_language(CXX CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)
find_package(Python 3.11 REQUIRED
             COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# pyproject.toml pins the oldest supported jaxlib: a handler built against newer
# headers does not load in an older jaxlib.
find_path(XLA_FFI_INCLUDE_DIR xla/ffi/api/ffi.h PATH_SUFFIXES jaxlib/include REQUIRED)

# The module carries the text of the device headers, for NVRTC.
file(GLOB headers CONFIGURE_DEPENDS kernels/device/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
foreach(header IN LISTS headers)
  cmake_path(GET header FILENAME name)
  file(READ ${header} text)
  string(APPEND embedded "CWISE_HEADER(\"${name}\", R\"cwise(${text})cwise\")\n")
endforeach()
file(WRITE ${PROJECT_BINARY_DIR}/device_headers.inc "${embedded}")

file(GLOB sources CONFIGURE_DEPENDS kernels/host/*.cc kernels/ops/*.cu)
nanobind_add_module(_kernels STABLE_ABI NOMINSIZE kernels/module.cc ${sources})
set_target_properties(_kernels PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_include_directories(_kernels PRIVATE kernels ${PROJECT_BINARY_DIR})
target_include_directories(_kernels SYSTEM PRIVATE ${XLA_FFI_INCLUDE_DIR})
target_link_libraries(_kernels PRIVATE CUDA::cudart_static)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(kernels/module.cc PROPERTIES
  COMPILE_DEFINITIONS CWISE_ARCHITECTURES="${architectures}")

install(TARGETS _kernels LIBRARY DESTINATION jax_cwise)
