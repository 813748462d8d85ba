// The special functions that CUDA lacks.
#pragma once

namespace cwise::lax {

constexpr double kPi = 3.14159265358979323846;

// Reflection and the recurrence take x to where the asymptotic series is exact enough.
template <class T>
__device__ T Digamma(T x) {
  if (x < 0 && x == floor(x)) return sqrt(T(-1));
  T shifts = 0;
  if (x < 0) {
    shifts = -T(kPi) / tan(T(kPi) * (x - rint(x)));
    x = 1 - x;
  }
  for (; x < (sizeof(T) == 4 ? 4 : 10); x += 1) shifts -= 1 / x;
  // B(2n) / 2n, from n = 7 down.
  constexpr double kSeries[] = {1. / 12,  -691. / 32760, 1. / 132, -1. / 240,
                                1. / 252, -1. / 120,     1. / 12};
  T series = 0;
#pragma unroll
  for (int n = 0; n < 7; ++n) series = (series + T(kSeries[n])) / (x * x);
  return shifts + (log(x) - T(0.5) / x - series);
}

// exp(-|x|) I(x), of order 0 or 1: by the power series near 0, and the asymptotic one further out.
template <int Order, class T>
__device__ T ScaledBessel(T x) {
  constexpr T kNegligible = sizeof(T) == 4 ? 1e-8 : 1e-17;
  const T size = fabs(x);
  const bool is_near = size < (sizeof(T) == 4 ? 10 : 20);
  T sum = 1, term = 1;
  for (int k = 1; fabs(term) > kNegligible * sum && k < (is_near ? 60 : 2 * size); ++k) {
    term *= is_near ? size * size / (4 * k * (k + Order))
                    : ((2 * k - 1) * (2 * k - 1) - 4 * Order) / (8 * k * size);
    sum += term;
  }
  if (is_near) return sum * exp(-size) * (Order ? x / 2 : 1);
  return (Order && x < 0 ? -sum : sum) / (sqrt(size) * sqrt(T(2 * kPi)));
}

}  // namespace cwise::lax
