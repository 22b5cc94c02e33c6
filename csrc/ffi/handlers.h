// The addresses of the XLA handlers, for code that includes nothing of XLA's.
#pragma once

namespace jaxflash::ffi {

struct Handler {
  void* execute;
  void* initialize = nullptr;  // the stage before a program runs
};

struct Handlers {
  Handler forward;
  Handler backward;
  Handler paged;
};

// Each module has one of these.
Handlers cpu_handlers();
Handlers cuda_handlers();

// Only the CPU's module has this.
void* write_rows_handler();

// And only CUDA's this.
Handler tangent_handler();

}  // namespace jaxflash::ffi
