// From what XLA passes a handler to the checked calls of core/call.h, and from a Status back.
#pragma once

#include <exception>
#include <new>

#include "core/call.h"
#include "core/program.h"
#include "ffi/buffers.h"
#include "host/status.h"
#include "xla/ffi/api/ffi.h"

namespace jaxflash::ffi {

struct Frame {
  Platform platform;
  xla::ffi::RemainingArgs operands;
  xla::ffi::RemainingRets results;
  xla::ffi::Dictionary attributes;
};

Status decode(const Frame& frame, ForwardCall& call, Mods& mods);
Status decode(const Frame& frame, PagedCall& call, Mods& mods);
Status decode(const Frame& frame, BackwardCall& call, Mods& mods);
Status decode(const Frame& frame, TangentCall& call, Mods& mods);

xla::ffi::Error to_error(const Status& status);

// Calls `run`, which gives a Status. No exception gets through to XLA.
template <class Run>
xla::ffi::Error guard(const Run& run) {
  try {
    return to_error(run());
  } catch (const std::bad_alloc&) {
    return {xla::ffi::ErrorCode::kResourceExhausted, "jaxflash: out of host memory"};
  } catch (const std::exception& error) {
    return to_error(internal_error(error.what()));
  }
}

// Decodes a call and hands it to `run`, with its functions.
template <class Call, class Run>
xla::ffi::Error handle(const Frame& frame, const Run& run) {
  return guard([&]() -> Status {
    Call call;
    Mods mods;
    JAXFLASH_TRY(decode(frame, call, mods));
    return run(call, mods);
  });
}

// The signature of attention's handlers, after the one context that their platform needs.
template <class Context>
auto binding() {
  return xla::ffi::Ffi::Bind().Ctx<Context>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace jaxflash::ffi
