// x times a real factor. A factor of 1 keeps x's bits.

#include "define_op.cuh"

namespace cwise {
namespace {

struct Scale : Elementwise {
  static constexpr bool kGated = true;
  static constexpr bool kTrees = true;
  using Dtypes = Types<Floats, Complexes>;
  template <class T>
  using Signature = T(WideReal<T>, T);

  template <class R>
  static __device__ int Chosen(R factor) {
    return factor == 1 ? 1 : 0;
  }

  template <class R, class T>
  __device__ T operator()(R factor, T x) const {
    return Times(x, factor);
  }
};

const Op& kScale = DefineOp<Scale>("scale");

}  // namespace
}  // namespace cwise
