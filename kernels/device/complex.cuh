// The rest of XLA's complex arithmetic, for generated code.
#pragma once

#include "numeric.cuh"

namespace cwise {

template <class R>
__device__ Complex<R> operator+(Complex<R> a, Complex<R> b) {
  return {a.re + b.re, a.im + b.im};
}

namespace lax {

template <class R>
__device__ Complex<R> FromParts(R re, R im) {
  return {re, im};
}

template <class R>
__device__ Complex<R> Exp(Complex<R> z) {
  if (z.im == 0) return {exp(z.re), 0};
  // The modulus may overflow where neither part does.
  const R whole = exp(z.re), half = exp(z.re / 2);
  const Complex<R> turn = {cos(z.im), sin(z.im)};
  return isinf(whole) ? Times(Times(turn, half), half) : Times(turn, whole);
}

template <class R>
__device__ Complex<R> Log(Complex<R> z) {
  const R large = Magnitude(z), small = fmin(fabs(z.re), fabs(z.im));
  const R ratio = large == small ? 1 : small / large;
  const bool has_nan = z.re != z.re || z.im != z.im;
  return {has_nan ? z.re + z.im : log(large) + log1p(ratio * ratio) / 2, atan2(z.im, z.re)};
}

}  // namespace lax
}  // namespace cwise
