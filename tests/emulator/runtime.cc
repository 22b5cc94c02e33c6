// Stands in for the CUDA runtime: launches run in the interpreter, before they return.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "device.h"
#include "machine.h"
#include "modules.h"

namespace {

struct Kernel {
  std::string name;
  size_t shared_limit = 48 * 1024;
};

std::map<const void*, Kernel>& kernels() {
  static std::map<const void*, Kernel> by_address;
  return by_address;
}

// Those of an H100 or an A100.
int attribute_of(cudaDeviceAttr attribute) {
  const std::map<cudaDeviceAttr, int> attributes{
      {cudaDevAttrComputeCapabilityMajor, architecture() / 10},
      {cudaDevAttrComputeCapabilityMinor, architecture() % 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, (architecture() == 90 ? 227 : 163) * 1024},
      {cudaDevAttrMultiProcessorCount, emulator::settings.multiprocessors}};
  return attributes.at(attribute);
}

thread_local std::string complaint;

template <class Run>
cudaError_t attempt(const std::string& what, Run run) {
  try {
    run();
    return cudaSuccess;
  } catch (const std::exception& error) {
    complaint = error.what() + (" in " + what);
    return cudaErrorUnknown;
  }
}

}  // namespace

extern "C" {

// nvcc's start-up code calls these.
void** __cudaRegisterFatBinary(void** wrapper) { return wrapper; }

void __cudaRegisterFunction(void**, const void* address, const char*, const char* name) {
  kernels()[address] = {name};
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}

// Only `kernel<<<...>>>` would get to these.
void __cudaPopCallConfiguration() { std::abort(); }
void __cudaGetKernel() { std::abort(); }
void __cudaLaunchKernel() { std::abort(); }

const char* cudaGetErrorString(cudaError_t) { return complaint.c_str(); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

// What is compiled at run time arrives as PTX, in place of machine code.
cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption*, void**,
                                unsigned, cudaLibraryOption*, void**, unsigned) {
  *library = static_cast<cudaLibrary_t>(const_cast<void*>(code));
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  *kernel = reinterpret_cast<cudaKernel_t>(library);
  kernels()[*kernel] = {emulator::add_module(name, reinterpret_cast<const char*>(library))};
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* address) {
  return attempt("a kernel's attributes", [&] { kernels().at(address); });
}

// With one device, no built-in kernel is loaded ahead.
cudaError_t cudaGetLastError() { std::abort(); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return attempt("the device's attributes", [&] { *value = attribute_of(attribute); });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  *found = cudaDriverEntryPointSuccess;
  return name == std::string_view("cuTensorMapEncodeTiled") ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  return attempt("memset", [&] {
    std::memset(emulator::global_memory(reinterpret_cast<uint64_t>(data), bytes, true, 1), value,
                bytes);
  });
}

cudaError_t cudaFuncSetAttribute(const void* address, cudaFuncAttribute attribute, int value) {
  Kernel& kernel = kernels().at(address);
  return attempt(kernel.name, [&] {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return;
    emulator::require(value <= attribute_of(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                      "more shared memory than the GPU has");
    kernel.shared_limit = value;
  });
}

// A dependent launch does not start early.
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* address,
                                void** arguments) {
  const size_t shared_bytes = config->dynamicSmemBytes;
  const Kernel& kernel = kernels().at(address);
  return attempt(kernel.name, [&] {
    emulator::require(shared_bytes <= kernel.shared_limit, "shared memory was not reserved");
    if (!emulator::settings.runs_kernels) {
      emulator::skipped_launches += kernel.name + " " + std::to_string(config->gridDim.x) + "\n";
      return;
    }
    emulator::launch(kernel.name, config->gridDim.x, config->blockDim.x, shared_bytes, arguments);
  });
}

}  // extern "C"
