// The bits of x where cond holds, else those of y.

#include "define_op.cuh"
#include "device/choose.cuh"

namespace cwise {
namespace {

struct Select : Elementwise {
  static constexpr bool kTrees = true;
  using Dtypes = Types<Bits<1>, Bits<2>, Bits<4>, Bits<8>, Bits<16>>;
  template <class T>
  using Signature = T(bool, T, T);

  template <class T>
  __device__ T operator()(bool cond, T x, T y) const {
    return cond ? x : y;
  }

  template <class T>
  static __device__ unsigned OnFourBytes(unsigned cond, unsigned x, unsigned y) {
    const unsigned mask = __vcmpne4(cond, 0);
    return (x & mask) | (y & ~mask);
  }
};

const Kernel kByRows = {kAnyDtype, 1, {}, MakeEntries<ChooseTraversal, /*Trees=*/true>()};
const Op& kSelect = DefineOp<Select>("select", &kByRows);

}  // namespace
}  // namespace cwise
