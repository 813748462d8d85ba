#include "cpu/code.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <string>

namespace cwise {
namespace {

namespace ffi = xla::ffi;

ffi::Unexpected<ffi::Error> Failure(const std::string& cause) {
  return ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                    "jax_cwise cannot load a loop's kernel: " + cause +
                        ". Compile the program again here, or pass implementation='xla'.");
}

}  // namespace

int CpuLevel() {
#define CWISE_HAS __builtin_cpu_supports
  if (!(CWISE_HAS("sse4.2") && CWISE_HAS("popcnt"))) return 1;
  if (!(CWISE_HAS("avx2") && CWISE_HAS("fma") && CWISE_HAS("bmi") && CWISE_HAS("bmi2"))) return 2;
  const bool has_avx512 = CWISE_HAS("avx512f") && CWISE_HAS("avx512bw") && CWISE_HAS("avx512cd") &&
                          CWISE_HAS("avx512dq") && CWISE_HAS("avx512vl");
  return has_avx512 ? 4 : 3;
#undef CWISE_HAS
}

ffi::ErrorOr<std::unique_ptr<Code>> Code::Load(std::string_view image, std::string_view symbols,
                                               int64_t entry, int64_t level) {
  if (level > CpuLevel()) {
    return Failure("it was compiled for x86-64-v" + std::to_string(level) +
                   ", and this CPU has only x86-64-v" + std::to_string(CpuLevel()));
  }
  void* pages =
      mmap(nullptr, image.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return Failure(std::strerror(errno));
  const auto start = reinterpret_cast<Entry>(static_cast<char*>(pages) + entry);
  std::unique_ptr<Code> code(new Code(pages, image.size(), start));

  std::memcpy(pages, image.data(), image.size());
  for (auto** slot = static_cast<void**>(pages); !symbols.empty(); ++slot) {
    const std::string name(symbols.substr(0, symbols.find(' ')));
    symbols.remove_prefix(std::min(name.size() + 1, symbols.size()));
    *slot = dlsym(RTLD_DEFAULT, name.c_str());
    if (*slot == nullptr) return Failure("the C library lacks " + name);
  }
  if (mprotect(pages, image.size(), PROT_READ | PROT_EXEC) != 0) {
    return Failure(std::string("its memory may not be executed: ") + std::strerror(errno));
  }
  return code;
}

Code::~Code() { munmap(pages_, bytes_); }

}  // namespace cwise
