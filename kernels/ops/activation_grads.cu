// The gradients of activations, from their result y and its cotangent dy.
// Products start from dy, so that a small dy keeps a large y in range.

#include "define_op.cuh"

namespace cwise {
namespace {

struct ActivationGrad : Elementwise {
  using Dtypes = Types<Floats, Complexes>;
  template <class T>
  using Signature = T(T, T);
};

struct ReciprocalGrad : ActivationGrad {
  template <class T>
  __device__ T operator()(T y, T dy) const {
    const T c = Conj(y);
    return dy == T(0) ? T(0) : -(dy * c) * c;
  }
};

struct SqrtGrad : ActivationGrad {
  template <class T>
  __device__ T operator()(T y, T dy) const {
    // Halve dy or double y, whichever cannot leave the range.
    const WideReal<T> shrink = Magnitude(y) > 1 ? 0.5f : 1.0f;
    return dy == T(0) ? T(0) : Divide(Times(dy, shrink), Times(Conj(y), 2 * shrink));
  }
};

struct RsqrtGrad : ActivationGrad {
  template <class T>
  __device__ T operator()(T y, T dy) const {
    const T c = Conj(y);
    return dy == T(0) ? T(0) : dy * Times(c, WideReal<T>(-0.5)) * c * c;
  }
};

struct TanhGrad : ActivationGrad {
  template <class T>
  __device__ T operator()(T y, T dy) const {
    return dy * (T(1) - y * y);
  }
};

struct SigmoidGrad : ActivationGrad {
  template <class T>
  __device__ T operator()(T y, T dy) const {
    return dy * y * (T(1) - y);
  }
};

const Op& kReciprocalGrad = DefineOp<ReciprocalGrad>("reciprocal_grad");
const Op& kSqrtGrad = DefineOp<SqrtGrad>("sqrt_grad");
const Op& kRsqrtGrad = DefineOp<RsqrtGrad>("rsqrt_grad");
const Op& kTanhGrad = DefineOp<TanhGrad>("tanh_grad");
const Op& kSigmoidGrad = DefineOp<SigmoidGrad>("sigmoid_grad");

}  // namespace
}  // namespace cwise
