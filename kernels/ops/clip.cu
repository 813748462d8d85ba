// x held between two bounds, and the tangent that goes with it.

#include "define_op.cuh"

namespace cwise {
namespace {

// The one of x, low and high that the clipped value is, as a payload.
template <class T>
__device__ T Route(T x, T low, T high, T for_x, T for_low, T for_high) {
  const bool above = high < x || high != high;
  const bool below = (above ? high : x) < low || low != low;
  return below ? for_low : above ? for_high : for_x;
}

struct Clip : Elementwise {
  static constexpr bool kTrees = true;
  using Dtypes = Types<Floats, SignedIntegers, UnsignedIntegers>;
  template <class T>
  using Signature = T(T, T, T);

  template <class T>
  __device__ T operator()(T x, T low, T high) const {
    return Route(x, low, high, x, low, high);
  }

  template <class T>
  static __device__ unsigned OnFourBytes(unsigned x, unsigned low, unsigned high) {
    return std::is_signed_v<T> ? __vmaxs4(__vmins4(x, high), low)
                               : __vmaxu4(__vminu4(x, high), low);
  }
};

struct ClipTangent : Elementwise {
  static constexpr bool kTrees = true;
  using Dtypes = Floats;
  template <class T>
  using Signature = T(T, T, T, T, T, T);

  template <class T>
  __device__ T operator()(T x, T low, T high, T dx, T dlow, T dhigh) const {
    return Route(x, low, high, dx, dlow, dhigh);
  }
};

const Op& kClip = DefineOp<Clip>("clip");
const Op& kClipTangent = DefineOp<ClipTangent>("clip_tangent");

}  // namespace
}  // namespace cwise
