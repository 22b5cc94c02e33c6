// The few things that kernels' launchers need from the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/launch/compiled_kernels.h"
#include "host/status.h"

namespace jaxflash::cuda {

struct Device {
  int ordinal = 0;
  int architecture = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
  int shared_bytes = 0;               // that a block may take
  bool has_dependent_launch = false;  // programmatic: see `await_previous_kernel`
};

// Where a call's kernels go.
struct Queue {
  Device device;
  cudaStream_t stream = nullptr;
  Dependency dependency;
  Specialization specialization;
  bool is_dry = false;  // whether to get the kernels ready, and enqueue nothing
  bool leaves_room = false;

  // For kernels after which the call launches another, if `more`.
  Queue followed(bool more = true) const {
    Queue queue = *this;
    queue.dependency.is_followed |= more;
    return queue;
  }
  // For a kernel beside which the next should start. A multiprocessor would otherwise be given just
  // the shared memory that this one needs.
  Queue with_room() const {
    Queue queue = *this;
    queue.leaves_room = true;
    return queue;
  }
  // For kernels that do their work only if an earlier one has set `*flag`.
  Queue only_if(const int* flag) const {
    Queue queue = *this;
    queue.dependency.is_needed = flag;
    return queue;
  }
};

inline Status check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  return internal_error(action, " failed: ", cudaGetErrorString(error));
}

void register_kernel(const void* kernel);

template <class Parameters>
class Launchable {
 public:
  explicit Launchable(void (*kernel)(Parameters, Dependency))
      : function_(reinterpret_cast<const void*>(kernel)) {
    register_kernel(function_);
  }
  // For a kernel that is only ever compiled at run time.
  explicit Launchable(const KernelSource& source) : source_(source) {
    source_.parameter_bytes = sizeof(Parameters);
  }

  // Every kernel that calls the score rule needs this: a call with functions has it compiled anew.
  Launchable or_from(const KernelSource& source) const {
    Launchable both(source);
    both.function_ = function_;
    return both;
  }

  Status find(const Queue& queue, const void*& function) const {
    function = function_;
    if (!queue.specialization.mods || !source_.header) return {};
    JAXFLASH_TRY(find_compiled(source_, queue.specialization, queue.device.architecture, function));
    cudaFuncAttributes attributes;  // Asking for them loads the kernel on this device.
    return queue.is_dry ? check(cudaFuncGetAttributes(&attributes, function), "loading a kernel")
                        : Status{};
  }

 private:
  const void* function_ = nullptr;
  KernelSource source_;
};

// `launch` takes kernels in this form, which is made as the module loads. So none escapes the list.
template <auto kKernel>
inline const Launchable launchable{kKernel};

// Launches a one-dimensional grid.
template <class Parameters>
Status launch(const Queue& queue, Launchable<Parameters> kernel, int64_t blocks, int threads,
              int shared_bytes, const Parameters& parameters) {
  if (blocks == 0) return {};
  if (blocks > INT32_MAX) return unsupported("the call needs ", blocks, " blocks; split the batch");
  const void* function;
  JAXFLASH_TRY(kernel.find(queue, function));
  if (queue.is_dry) return {};
  if (shared_bytes > 48 * 1024) {  // The attribute is per device, and cheap to set again.
    JAXFLASH_TRY(check(
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory"));
  }
  if (queue.leaves_room) {
    JAXFLASH_TRY(
        check(cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared),
              "reserving shared memory"));
  }
  void* arguments[] = {const_cast<Parameters*>(&parameters),
                       const_cast<Dependency*>(&queue.dependency)};
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(blocks),
                                  .blockDim = threads,
                                  .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                  .stream = queue.stream,
                                  .attrs = &dependent,
                                  .numAttrs = queue.device.has_dependent_launch};
  return check(cudaLaunchKernelExC(&config, function, arguments), "launching a kernel");
}

}  // namespace jaxflash::cuda
