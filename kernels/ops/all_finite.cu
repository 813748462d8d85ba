// Counts infinities and NaNs. A boolean result says that the count is zero.

#include "define_op.cuh"

namespace cwise {
namespace {

struct AllFinite : Summed {
  using Dtypes = Floats;
  template <class T>
  using Signature = WideReal<T>(T);

  template <class T>
  __device__ T operator()(T x) const {
    return isfinite(x) ? 0 : 1;
  }
};

const Op& kAllFinite = DefineOp<AllFinite>("all_finite");

}  // namespace
}  // namespace cwise
