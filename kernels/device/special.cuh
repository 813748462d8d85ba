// The special functions that CUDA lacks, or rounds differently than XLA.
#pragma once

#include "numeric.cuh"

namespace cwise::lax {

constexpr double kPi = 3.14159265358979323846;

// Lanczos's approximation with g = 7, in XLA's order of operations. CUDA's `lgamma` is closer to
// the truth, but `random.poisson` accepts or rejects a draw by the last bits of this one.
template <class T>
__device__ T LogGamma(T x) {
  constexpr double kLanczos[] = {676.520368121885098567,  -1259.13921672240287047,
                                 771.323428777653078849,  -176.615029162140599066,
                                 12.5073432786869048145,  -0.138571095265720116896,
                                 9.98436957801957086e-06, 1.50563273514931156e-07};
  constexpr double kLogOfShift = 2.01490302054226476, kLogOfRootOfTwoPi = 0.918938533204672742;
  const auto quotient = [](T a, T b) -> T {
    if constexpr (sizeof(T) == 4) return XlaQuotient(a, b);
    return a / b;
  };

  const bool is_reflected = x < T(0.5);
  const T z = is_reflected ? -x : x - 1;
  T series = T(0.99999999999980993228);
#pragma unroll
  for (int k = 0; k < 8; ++k) series += quotient(T(kLanczos[k]), z + T(k + 1));
  const T log_t = log1p(z * T(1 / 7.5)) + T(kLogOfShift);
  const T power = (z + T(0.5) - quotient(z + T(7.5), log_t)) * log_t;
  const T direct = power + T(kLogOfRootOfTwoPi) + log(series);
  if (isinf(x)) return fabs(x);
  if (!is_reflected) return direct;

  const T fraction = fabs(x) - floor(fabs(x));
  const T log_of_sine = log(sin(T(kPi) * (fraction > T(0.5) ? 1 - fraction : fraction)));
  return isfinite(log_of_sine) ? T(1.14472988584940017) - log_of_sine - direct : -log_of_sine;
}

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
