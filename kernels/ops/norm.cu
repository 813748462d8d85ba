// From an l2 loss to a norm, and the tangent that goes with it.

#include "define_op.cuh"

namespace cwise {
namespace {

struct Norm : Elementwise {
  static constexpr bool kTrees = true;
  using Dtypes = Types<float, double>;
  template <class T>
  using Signature = T(T);

  template <class T>
  __device__ T operator()(T loss) const {
    return sqrt(2 * loss);
  }
};

struct OverNorm : Norm {
  template <class T>
  using Signature = T(T, T);

  template <class T>
  __device__ T operator()(T norm, T tangent) const {
    return norm == 0 ? 0 : tangent / norm;
  }
};

const Op& kNorm = DefineOp<Norm>("norm");
const Op& kOverNorm = DefineOp<OverNorm>("over_norm");

}  // namespace
}  // namespace cwise
