// The sums of x * x / 2, of a * b, and of x.

#include "define_op.cuh"

namespace cwise {
namespace {

template <class T, class Accumulator = WideReal<T>>
struct SumOf {
  using Unary = Accumulator(T);
  using Binary = Accumulator(T, T);
};

using NaturalSums = Types<SumOf<Half>, SumOf<BFloat16>, SumOf<float>, SumOf<double>>;
using DoubleSums = Types<SumOf<Half, double>, SumOf<BFloat16, double>, SumOf<float, double>>;

struct L2Loss : Summed {
  using Dtypes = Types<NaturalSums, DoubleSums>;
  template <class T>
  using Signature = typename T::Unary;

  template <class T>
  __device__ T operator()(T x) const {
    return T(0.5) * x * x;
  }
};

struct Dot : Summed {
  using Dtypes = Types<NaturalSums, DoubleSums>;
  template <class T>
  using Signature = typename T::Binary;

  template <class T>
  __device__ T operator()(T a, T b) const {
    return a * b;
  }
};

struct Sum : Summed {
  using Dtypes = NaturalSums;
  template <class T>
  using Signature = typename T::Unary;

  template <class T>
  __device__ T operator()(T x) const {
    return x;
  }
};

const Op& kL2Loss = DefineOp<L2Loss>("l2_loss");
const Op& kDot = DefineOp<Dot>("dot");
const Op& kSum = DefineOp<Sum>("sum");

}  // namespace

const Op& SumOp() { return kSum; }

}  // namespace cwise
