#include <string_view>
#include <type_traits>

#include "cuda/launch/dispatch.h"
#include "ffi/decode.h"
#include "ffi/handlers.h"

namespace jaxflash::ffi {
namespace {

bool may_compile(xla::ffi::Dictionary attributes) {
  const auto results = attributes.get<std::string_view>("results");
  return attributes.contains("mask_program") || attributes.contains("score_program") ||
         attributes.contains("batch_invariant") ||
         (results.has_value() && results->find("max_logits") != std::string_view::npos);
}

template <class Call, Status (*kRun)(const Call&, const Mods&, cuda::Target)>
struct Stages {
  static xla::ffi::Error run(cuda::Target target, const Frame& frame) {
    return handle<Call>(
        frame, [&](const Call& call, const Mods& mods) { return kRun(call, mods, target); });
  }

  // Kernels are compiled and loaded here, before any graph is captured.
  static xla::ffi::Error initialize(xla::ffi::RemainingArgs operands,
                                    xla::ffi::RemainingRets results,
                                    xla::ffi::Dictionary attributes) {
    if (std::is_same_v<Call, TangentCall> || may_compile(attributes)) {
      run({.is_dry = true},
          {Platform::kCuda, operands, results, attributes});  // The next stage reports any error.
    }
    return guard([] {
      cuda::initialize();
      return Status();
    });
  }

  static xla::ffi::Error execute(cuda::Stream stream, xla::ffi::RemainingArgs operands,
                                 xla::ffi::RemainingRets results, xla::ffi::Dictionary attributes) {
    return run({stream}, {Platform::kCuda, operands, results, attributes});
  }

  static Handler handler() {
    using xla::ffi::ExecutionStage, xla::ffi::Traits;
    XLA_FFI_DEFINE_HANDLER(kExecute, execute, binding<xla::ffi::PlatformStream<cuda::Stream>>(),
                           {Traits::kCmdBufferCompatible});
    XLA_FFI_DEFINE_HANDLER(
        kInitialize, initialize,
        xla::ffi::Ffi::Bind<ExecutionStage::kInitialize>().RemainingArgs().RemainingRets().Attrs(),
        {Traits::kCmdBufferCompatible});
    return {reinterpret_cast<void*>(kExecute), reinterpret_cast<void*>(kInitialize)};
  }
};

}  // namespace

Handlers cuda_handlers() {
  return {Stages<ForwardCall, cuda::forward>::handler(),
          Stages<BackwardCall, cuda::backward>::handler(),
          Stages<PagedCall, cuda::paged>::handler()};
}

Handler tangent_handler() { return Stages<TangentCall, cuda::tangent>::handler(); }

}  // namespace jaxflash::ffi
