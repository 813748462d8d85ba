// The types that functors compute in.
#pragma once

#include "half.cuh"

namespace cwise {

// Textbook arithmetic, as in XLA. libcu++'s complex type recovers infinities
// from a NaN product, and so would disagree with the jnp lowering.
template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;

  Complex() = default;
  __device__ Complex(R re, R im = 0) : re(re), im(im) {}

  __device__ Complex operator-() const { return {-re, -im}; }
  __device__ Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  __device__ Complex operator*(Complex z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
  __device__ bool operator==(Complex z) const { return re == z.re && im == z.im; }
};

template <class T>
__device__ T Conj(T x) {
  return x;
}
template <class R>
__device__ Complex<R> Conj(Complex<R> z) {
  return {z.re, -z.im};
}

// x times a real factor, which leaves an infinite part out of the other part.
template <class R>
__device__ R Times(R x, R factor) {
  return x * factor;
}
template <class R>
__device__ Complex<R> Times(Complex<R> z, R factor) {
  return {z.re * factor, z.im * factor};
}

// The size of the larger part.
template <class R>
__device__ R Magnitude(R x) {
  return fabs(x);
}
template <class R>
__device__ R Magnitude(Complex<R> z) {
  return fmax(fabs(z.re), fabs(z.im));
}

template <class R>
__device__ R Divide(R n, R d) {
  return n / d;
}
// Scaled by the larger part of d, so that nothing is squared out of range.
template <class R>
__device__ Complex<R> Divide(Complex<R> n, Complex<R> d) {
  const bool real_leads = fabs(d.re) >= fabs(d.im) || isinf(d.re);
  const R large = real_leads ? d.re : d.im;
  const R small = real_leads ? d.im : d.re;
  const R ratio = (large == 0 && small == 0) || isinf(large) ? 0 : small / large;
  const R weight = 1 / (1 + ratio * ratio);
  const Complex<R> turned =
      n * (real_leads ? Complex<R>(weight, -ratio * weight) : Complex<R>(ratio * weight, -weight));
  return {turned.re / large, turned.im / large};
}

// The instructions that XLA divides and takes roots with, which are within 2 ulp. Those that round
// exactly have a branch, so a thread could not work on two at once.
__device__ inline float XlaQuotient(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

__device__ inline float XlaRoot(float x) {
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

}  // namespace cwise
