// The half precision types, for storage only. With these in place of CUDA's own,
// compiling at run time needs no toolkit headers.
#pragma once

namespace cwise {

struct Half {
  unsigned short bits;

  Half() = default;
  __device__ explicit Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ explicit Half(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
};

struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  __device__ explicit BFloat16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const unsigned word = __float_as_uint(x);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  __device__ explicit BFloat16(double x) : BFloat16(RoundToOdd(x)) {}

 private:
  // The last bit records that something was cut off, so rounding again is exact.
  static __device__ float RoundToOdd(double x) {
    const float cut = __double2float_rz(x);
    return __uint_as_float(__float_as_uint(cut) | (cut != x));
  }
};

// Half precision is computed in float and rounded once.
template <class T>
__device__ T Widen(T x) {
  return x;
}
__device__ inline float Widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
__device__ inline float Widen(BFloat16 x) { return __uint_as_float(unsigned{x.bits} << 16); }

}  // namespace cwise
