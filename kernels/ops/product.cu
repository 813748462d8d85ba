// a * b, and 0 where either is 0.

#include "define_op.cuh"

namespace cwise {
namespace {

struct Product : Elementwise {
  using Dtypes = Types<float, double, Complexes>;
  template <class T>
  using Signature = T(T, T);

  template <class T>
  __device__ T operator()(T a, T b) const {
    return a == T(0) || b == T(0) ? T(0) : a * b;
  }
};

const Op& kProduct = DefineOp<Product>("product");

}  // namespace
}  // namespace cwise
