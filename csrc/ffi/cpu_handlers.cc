#include <functional>
#include <utility>

#include "cpu/dispatch.h"
#include "ffi/decode.h"
#include "ffi/handlers.h"

namespace jaxflash::ffi {
namespace {

template <class Call, void (*kRun)(const Call&, const Mods&, const cpu::Threads&)>
xla::ffi::Error run(xla::ffi::ThreadPool pool, xla::ffi::RemainingArgs operands,
                    xla::ffi::RemainingRets results, xla::ffi::Dictionary attributes) {
  return handle<Call>(
      {Platform::kCpu, operands, results, attributes}, [&](const Call& call, const Mods& mods) {
        kRun(call, mods, {static_cast<int>(pool.num_threads()), [&](std::function<void()> work) {
                            pool.Schedule(std::move(work));
                          }});
        return Status();
      });
}

XLA_FFI_DEFINE_HANDLER(kForward, (run<ForwardCall, cpu::forward>), binding<xla::ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kBackward, (run<BackwardCall, cpu::backward>),
                       binding<xla::ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kPaged, (run<PagedCall, cpu::paged>), binding<xla::ffi::ThreadPool>());

}  // namespace

Handlers cpu_handlers() {
  return {{reinterpret_cast<void*>(kForward)},
          {reinterpret_cast<void*>(kBackward)},
          {reinterpret_cast<void*>(kPaged)}};
}

}  // namespace jaxflash::ffi
