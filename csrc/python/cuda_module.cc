#include "cuda/launch/compiled_kernels.h"
#include "cuda/launch/dispatch.h"
#include "python/exports.h"

NB_MODULE(_cuda, module) {
  jaxflash::python::export_handlers(module, jaxflash::ffi::cuda_handlers());
  module.attr("tangent") = jaxflash::python::stages(jaxflash::ffi::tangent_handler());
  module.def("load_kernels", &jaxflash::cuda::load_kernels);
  module.def("set_compiler", [](uintptr_t address) {
    jaxflash::cuda::set_compiler(reinterpret_cast<jaxflash::cuda::Compiler>(address));
  });
  module.attr("architectures") = JAXFLASH_CUDA_ARCHS;
  module.attr("cuda_version") = JAXFLASH_CUDA_VERSION;
}
