// What XLA's elementwise ops mean where C++ differs or leaves it undefined.
// Generated functors call these. Half precision is widened before it gets here.
#pragma once

#include "half.cuh"
#include "numeric.cuh"
#include "random.cuh"
#include "special.cuh"
#include "vector.cuh"

namespace cwise::lax {

template <class T>
constexpr int kBits = 8 * sizeof(T);
template <class T>
constexpr bool kFloat = false;
template <>
constexpr bool kFloat<float> = true;
template <>
constexpr bool kFloat<double> = true;
template <class T>
constexpr bool kSigned = T(-1) < T(0);
template <class T>
constexpr T kLowest = kSigned<T> ? T(1ull << (kBits<T> - 1)) : T(0);
template <class T>
constexpr T kHighest = T(~kLowest<T>);

// ---- Integers, which wrap around ----

using Wrapping = unsigned long long;

// The bits of x, with zeros above them.
template <class T>
__device__ Wrapping Unsigned(T x) {
  return Wrapping(x) & (~0ull >> (64 - kBits<T>));
}

template <class T>
__device__ T Quotient(T a, T b) {
  if (b == 0) return T(-1);
  return kSigned<T> && b == T(-1) ? T(0 - Wrapping(a)) : T(a / b);
}

template <class T>
__device__ T Remainder(T a, T b) {
  if (b == 0) return a;
  return kSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

template <class T>
__device__ T ShiftLeft(T x, T n) {
  return Unsigned(n) < kBits<T> ? T(Wrapping(x) << n) : T(0);
}

template <class T>
__device__ T ShiftRightLogical(T x, T n) {
  return Unsigned(n) < kBits<T> ? T(Unsigned(x) >> n) : T(0);
}

template <class T>
__device__ T ShiftRightArithmetic(T x, T n) {
  const Wrapping top = Unsigned(x) >> (kBits<T> - 1) ? ~0ull : 0;
  return T(ShiftRightLogical(T(x ^ top), n) ^ top);
}

// Rounds towards zero and saturates. NaN becomes 0.
template <class T, class F>
__device__ T ToInteger(F x) {
  if (x != x) return 0;
  if (x <= F(kLowest<T>)) return kLowest<T>;
  return x >= F(kHighest<T>) ? kHighest<T> : T(x);
}

// ---- Any dtype ----

// NaN wins, and 0 is above -0.
template <class T>
__device__ T Max(T a, T b) {
  if constexpr (!kFloat<T>) {
    return a < b ? b : a;
  } else {
    return a != a || b != b ? a + b : fmax(a, b);
  }
}

template <class T>
__device__ T Min(T a, T b) {
  if constexpr (!kFloat<T>) {
    return b < a ? b : a;
  } else {
    return a != a || b != b ? a + b : fmin(a, b);
  }
}

// A number that orders floats by their bits, from -NaN through -0 and 0 to NaN.
template <class T>
__device__ T TotalOrder(T x) {
  return x;
}
__device__ inline int TotalOrder(float x) {
  const auto bits = BitCast<int>(x);
  return bits < 0 ? bits ^ kHighest<int> : bits;
}
__device__ inline long long TotalOrder(double x) {
  const auto bits = BitCast<long long>(x);
  return bits < 0 ? bits ^ kHighest<long long> : bits;
}

// Zeros and NaN are their own sign.
template <class T>
__device__ T Sign(T x) {
  return x > 0 ? T(1) : x < 0 ? T(-1) : x;
}

// By squaring, in the order in which JAX lowers it.
template <int N, class T>
__device__ T Power(T x) {
  if constexpr (N < 0) {
    return Divide(T(1), Power<-N>(x));
  } else {
    T result = 1;
    bool is_first = true;
#pragma unroll
    for (int n = N; n > 0; n /= 2, x = x * x) {
      if (n % 2 == 0) continue;
      result = is_first ? x : result * x;  // A complex infinity times 1 would hold a NaN.
      is_first = false;
    }
    return result;
  }
}

}  // namespace cwise::lax
