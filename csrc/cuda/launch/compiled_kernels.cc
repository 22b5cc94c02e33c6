#include "cuda/launch/compiled_kernels.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

namespace jaxflash::cuda {
namespace {

std::atomic<Compiler> compiler;

Status compile(const KernelSource& kernel, const Specialization& specialization, int architecture,
               cudaKernel_t& loaded) {
  Compiled compiled;
  if (const Compiler run = compiler) {
    run(generate_source(kernel, specialization).c_str(), kernel.expression().c_str(), architecture,
        &compiled);
  }
  if (compiled.error) return unsupported(compiled.error);
  if (!compiled.image) return internal_error("no compiler gave a kernel for the call's functions");
  cudaLibrary_t library;
  cudaError_t error =
      cudaLibraryLoadData(&library, compiled.image, nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (error == cudaSuccess) error = cudaLibraryGetKernel(&loaded, library, compiled.symbol);
  if (error == cudaSuccess) return {};
  return internal_error("loading a kernel from NVRTC failed: ", cudaGetErrorString(error));
}

}  // namespace

void set_compiler(Compiler given) { compiler = given; }

Status find_compiled(const KernelSource& kernel, const Specialization& specialization,
                     int architecture, const void*& function) {
  using Key = std::tuple<const char*, uintptr_t, int, std::string>;
  static std::mutex mutex;
  static std::map<Key, cudaKernel_t> kernels;
  const Key key{kernel.name, reinterpret_cast<uintptr_t>(kernel.arguments), architecture,
                specialization.key()};
  std::unique_lock lock(mutex);
  auto found = kernels.find(key);
  if (found == kernels.end()) {
    lock.unlock();  // Other calls go on meanwhile, and one of them may hold Python's lock.
    cudaKernel_t loaded;
    JAXFLASH_TRY(compile(kernel, specialization, architecture, loaded));
    lock.lock();
    found = kernels.emplace(key, loaded).first;
  }
  function = found->second;
  return {};
}

}  // namespace jaxflash::cuda
