// The CUDA back end's handlers, for XLA's CPU platform.
#include "cuda/launch/compiled_kernels.h"
#include "cuda/launch/dispatch.h"
#include "device.h"
#include "ffi/decode.h"
#include "machine.h"

namespace {

using namespace jaxflash;

Workspace& workspace_of(auto& call) { return call.workspace; }
Workspace& workspace_of(PagedCall& call) { return call.forward.workspace; }
Workspace& workspace_of(TangentCall& call) { return call.backward.workspace; }

template <class Call, Status (*kRun)(const Call&, const Mods&, cuda::Target)>
xla::ffi::Error run(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
                    xla::ffi::Dictionary attributes) {
  const auto allow = [](const xla::ffi::AnyBuffer& buffer, bool is_result) {
    emulator::allocations.push_back(
        {reinterpret_cast<uint64_t>(buffer.untyped_data()), buffer.size_bytes(), is_result});
    if (is_result) std::memset(buffer.untyped_data(), emulator::kPoison, buffer.size_bytes());
  };
  emulator::allocations.clear();
  for (size_t i = 0; i < operands.size(); ++i) allow(*operands.get<xla::ffi::AnyBuffer>(i), false);
  for (size_t i = 0; i < results.size(); ++i) allow(**results.get<xla::ffi::AnyBuffer>(i), true);
  return ffi::handle<Call>(
      {ffi::Platform::kCuda, operands, results, attributes}, [&](Call call, const Mods& mods) {
        if (emulator::settings.has_ample_workspace) workspace_of(call).bytes = size_t{1} << 40;
        if (std::is_same_v<Call, TangentCall> || mods.mask.size || mods.score.size)
          JAXFLASH_TRY(kRun(call, mods, {.is_dry = true}));
        return kRun(call, mods, {});
      });
}

auto binding() { return xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

}  // namespace

extern "C" void set_compiler(cuda::Compiler compiler) { cuda::set_compiler(compiler); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(forward, (run<ForwardCall, cuda::forward>), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(backward, (run<BackwardCall, cuda::backward>), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(paged, (run<PagedCall, cuda::paged>), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tangent, (run<TangentCall, cuda::tangent>), binding());
