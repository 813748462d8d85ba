// From a C++ function to an XLA FFI handler.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>

#include "host/op.h"
#include "xla/ffi/api/ffi.h"

namespace cwise {

// What all our calls have: a stream, and any number of operands and results.
template <xla::ffi::ExecutionStage Stage = xla::ffi::ExecutionStage::kExecute>
auto CallBinding() {
  namespace ffi = xla::ffi;
  return ffi::Ffi::Bind<Stage>()
      .template Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets();
}

// Binds run(op, stream, operands, results, attributes...), whose exceptions
// become errors. It only enqueues kernels, so XLA may capture it in a graph.
template <class Binding, class... Argument>
const Handler* Bind(const Op& op, Binding binding, void (*run)(const Op&, Argument...)) {
  namespace ffi = xla::ffi;
  const auto call = [&op, run](Argument... arguments) {
    const auto explain = [&](const std::exception& e) {
      return "jax_cwise " + op.name + ": " + e.what();
    };
    try {
      run(op, arguments...);
      return ffi::Error::Success();
    } catch (const std::invalid_argument& e) {
      return ffi::Error::InvalidArgument(explain(e));
    } catch (const std::exception& e) {
      return ffi::Error::Internal(explain(e));
    }
  };

  struct Bound : Handler {
    std::unique_ptr<ffi::Ffi> typed;
    XLA_FFI_Error* Call(XLA_FFI_CallFrame* frame) const override { return typed->Call(frame); }
  };
  auto* bound = new Bound;  // XLA may call it for as long as the process lives.
  bound->typed = binding.To(call, {ffi::Traits::kCmdBufferCompatible});
  return bound;
}

}  // namespace cwise
