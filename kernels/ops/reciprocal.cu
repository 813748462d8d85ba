// 1 / x.

#include "define_op.cuh"

namespace cwise {
namespace {

struct Reciprocal : Elementwise {
  using Dtypes = Types<Floats, Complexes, SignedIntegers>;
  template <class T>
  using Signature = T(T);

  template <class T>
  __device__ T operator()(T x) const {
    if constexpr (std::is_integral_v<T>) {
      return x == 1 || x == -1 ? x : 0;
    } else {
      return Divide(T(1), x);
    }
  }

  template <class T>
  static __device__ unsigned OnFourBytes(unsigned x) {
    return x & (__vcmpeq4(x, 0x01010101) | __vcmpeq4(x, 0xffffffff));
  }
};

const Op& kReciprocal = DefineOp<Reciprocal>("reciprocal");

}  // namespace
}  // namespace cwise
