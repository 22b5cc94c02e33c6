#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/program.h"
#include "cpu/instruction_set.h"
#include "ffi/buffers.h"
#include "host/architectures.h"
#include "python/exports.h"

NB_MODULE(_cpu, module) {
  jaxflash::python::export_handlers(module, jaxflash::ffi::cpu_handlers());
  module.attr("write_rows") = nanobind::capsule(jaxflash::ffi::write_rows_handler());
  module.def("instruction_sets", &jaxflash::cpu::instruction_sets);
  module.def("instruction_set", &jaxflash::cpu::instruction_set);
  module.def("select_instruction_set", &jaxflash::cpu::select_instruction_set);
  // Python has copies of these, which the tests compare.
  module.def("buffer_axes", &jaxflash::ffi::Buffers::axes);
  module.def("serves", &jaxflash::serves);
#define JAXFLASH_OPCODE(name, form) #name " "
  module.attr("opcodes") = JAXFLASH_OPCODES(JAXFLASH_OPCODE);
#undef JAXFLASH_OPCODE
  module.attr("longest_program") = jaxflash::Program::kMaxSize;
  module.attr("most_captures") = jaxflash::Mods::kMaxCaptures;
}
