// CUDA's device language for the host compiler. It includes no standard header, which would
// take longer to compile than a generated kernel does.
#pragma once

#define __host__
#define __device__
#define __global__
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static  // Blocks run one at a time.

namespace emulator {

struct Position {
  unsigned x;
};
extern Position thread, block;

void SyncBlock();
void SyncCluster();
// A block that waits for its cluster must get these bytes back as it left them.
void UseShared(void* memory, unsigned bytes);
// Waits for the members, and returns the value that each of them gave, by its lane.
const unsigned long long* ExchangeInWarp(unsigned members, unsigned long long value);
void AwaitPreviousKernel();

template <class To, class From>
To Bits(From from) {
  To to = {};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class Byte, class Combine>
unsigned OnEachByte(unsigned a, unsigned b, Combine combine) {
  unsigned result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    result |= (combine(Byte(a >> shift), Byte(b >> shift)) & 0xffu) << shift;
  }
  return result;
}

}  // namespace emulator

namespace cwise {

// ---- Threads ----

static const emulator::Position &threadIdx = emulator::thread, &blockIdx = emulator::block;

inline void __syncthreads() { emulator::SyncBlock(); }
inline void __syncwarp(unsigned members) { emulator::ExchangeInWarp(members, 0); }

template <class T>
T __shfl_xor_sync(unsigned members, T value, unsigned distance) {
  const auto* values = emulator::ExchangeInWarp(members, emulator::Bits<unsigned long long>(value));
  return emulator::Bits<T>(values[threadIdx.x % 32 ^ distance]);
}

inline unsigned __ballot_sync(unsigned members, bool vote) {
  const auto* votes = emulator::ExchangeInWarp(members, vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

// ---- Integers and bits ----

template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return a < b ? a : b;
}
template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}

using Word64 = unsigned long long;
inline void memcpy(void* to, const void* from, Word64 bytes) { __builtin_memcpy(to, from, bytes); }
inline Word64 __cvta_generic_to_global(const void* address) { return Word64(address); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __popcll(Word64 x) { return __builtin_popcountll(x); }
inline int __clzll(Word64 x) { return x == 0 ? 64 : __builtin_clzll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return Word64{a} * b >> 32; }
inline Word64 __umul64hi(Word64 a, Word64 b) { return __uint128_t{a} * b >> 64; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (Word64{high} << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __float_as_uint(float x) { return emulator::Bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return emulator::Bits<float>(x); }

#define ON_EACH_BYTE(name, Byte, expression)                                            \
  inline unsigned name(unsigned x, unsigned y) {                                        \
    return emulator::OnEachByte<Byte>(x, y, [](Byte a, Byte b) { return expression; }); \
  }
ON_EACH_BYTE(__vmaxs4, signed char, max(a, b))
ON_EACH_BYTE(__vmins4, signed char, min(a, b))
ON_EACH_BYTE(__vmaxu4, unsigned char, max(a, b))
ON_EACH_BYTE(__vminu4, unsigned char, min(a, b))
ON_EACH_BYTE(__vcmpeq4, unsigned char, a == b ? 0xff : 0)
ON_EACH_BYTE(__vcmpne4, unsigned char, a != b ? 0xff : 0)

// ---- Floats ----

// These are the C library's, under CUDA's overloaded names.
// clang-format off
#define UNARY(name) float name(float) asm(#name "f"); double name(double) asm(#name);
#define BINARY(name) float name(float, float) asm(#name "f"); double name(double, double) asm(#name);
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(round) UNARY(rint) UNARY(sqrt) UNARY(cbrt)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(erf) UNARY(erfc)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(lgamma) BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(hypot) BINARY(nextafter)
float fma(float, float, float) asm("fmaf"); double fma(double, double, double) asm("fma");
// clang-format on

inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

template <class T>
T rsqrt(T x) {
  return 1 / sqrt(x);
}

// Unlike C, CUDA promises that 0 is above -0.
template <class T>
T fmax(T a, T b) {
  return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b;
}
template <class T>
T fmin(T a, T b) {
  return -fmax(-a, -b);
}

// C lacks it. Newton's method cannot overshoot from 0, as erf is concave on either side.
template <class T>
T erfinv(T y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y / T(0) : T(__builtin_nan(""));
  double x = 0 * y;
  for (int step = 0; y != 0 && step < 64; ++step) x += (y - erf(x)) * exp(x * x) * 0.88622692545;
  return x;
}

inline float __double2float_rz(double x) {
  const float nearest = x;
  return fabs(nearest) > fabs(x) ? __builtin_nextafterf(nearest, 0) : nearest;
}

// ---- Inline PTX, which build.py turns into calls of these ----

namespace ptx {

inline void cvt_rn_f16_f32(unsigned short& bits, float x) {
  bits = emulator::Bits<unsigned short>(_Float16(x));
}
inline void cvt_rn_f16_f64(unsigned short& bits, double x) {
  bits = emulator::Bits<unsigned short>(_Float16(x));
}
inline void cvt_f32_f16(float& x, unsigned short bits) { x = emulator::Bits<_Float16>(bits); }
inline void cvt_rn_bf16_f32(unsigned short& bits, float x) {
  const unsigned word = __float_as_uint(x), cut_off = word & 0xffff;
  const bool up = cut_off > 0x8000 || (cut_off == 0x8000 && word & 0x10000);
  bits = x != x ? 0x7fff : (word >> 16) + up;
}

inline void div_full_f32(float& quotient, float a, float b) { quotient = a / b; }
inline void sqrt_approx_f32(float& root, float x) { root = sqrt(x); }

template <class... Word>
void StoreWords(Word64 address, Word... words) {
  struct alignas(4 * sizeof...(Word)) Vector {
    unsigned words[sizeof...(Word)];
  };
  *reinterpret_cast<Vector*>(address) = {{words...}};
}
inline void st_global_v2_b32(Word64 address, unsigned a, unsigned b) { StoreWords(address, a, b); }
inline void st_global_v4_b32(Word64 address, unsigned a, unsigned b, unsigned c, unsigned d) {
  StoreWords(address, a, b, c, d);
}

inline void prefetch_global_L2(Word64 address) { (void)*reinterpret_cast<volatile char*>(address); }
inline void barrier_cluster_arrive_aligned() {}
inline void barrier_cluster_wait_aligned() { emulator::SyncCluster(); }
inline void griddepcontrol_wait() { emulator::AwaitPreviousKernel(); }
inline void griddepcontrol_launch_dependents() {}

}  // namespace ptx
}  // namespace cwise
