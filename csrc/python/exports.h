// What both compiled modules export.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/handlers.h"

namespace jaxflash::python {

inline nanobind::object stages(const ffi::Handler& handler) {
  if (!handler.initialize) return nanobind::capsule(handler.execute);
  nanobind::dict both;
  both["initialize"] = nanobind::capsule(handler.initialize);
  both["execute"] = nanobind::capsule(handler.execute);
  return both;
}

inline void export_handlers(nanobind::module_& module, const ffi::Handlers& handlers) {
  module.attr("forward") = stages(handlers.forward);
  module.attr("backward") = stages(handlers.backward);
  module.attr("paged") = stages(handlers.paged);
  module.attr("jaxlib_version") = JAXFLASH_JAXLIB_VERSION;
}

}  // namespace jaxflash::python
