#include "cuda/dispatch.h"

#include <cstdlib>
#include <initializer_list>

#include "cuda/empty.h"
#include "cuda/exact/exact.h"
#include "cuda/prepare.h"
#include "cuda/sm80/family.h"
#include "cuda/sm90/family.h"

namespace jaxflash::cuda {
namespace {

constexpr int kLargestHead = 256;
constexpr int kHopper = 90;
constexpr int kFirstUnknown = 130;  // No compiler that the build supports knows such a chip.

Status find_current(Device& device) {
  JAXFLASH_TRY(check(cudaGetDevice(&device.ordinal), "finding the GPU"));
  const auto read = [&](cudaDeviceAttr attribute, int& value) {
    return check(cudaDeviceGetAttribute(&value, attribute, device.ordinal), "querying the GPU");
  };
  int major = 0;
  int minor = 0;
  JAXFLASH_TRY(read(cudaDevAttrComputeCapabilityMajor, major));
  JAXFLASH_TRY(read(cudaDevAttrComputeCapabilityMinor, minor));
  device.architecture = 10 * major + minor;
  JAXFLASH_TRY(read(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.shared_bytes));
  // Lets the tests run a consumer card's tiles on any GPU.
  if (std::getenv("_JAXFLASH_SMALL_TILES")) device.shared_bytes = sm80::kSmallBytes;
  return read(cudaDevAttrMultiProcessorCount, device.multiprocessors);
}

// Machine code runs on its own compute capability, and on later ones of the same major version.
// For chips that no build can name, the driver compiles the build's PTX.
bool is_compiled_for(int architecture) {
  if (architecture >= kFirstUnknown) return true;
  char* end = nullptr;
  for (const char* word = JAXFLASH_CUDA_ARCHS; *word; word = end) {
    const long compiled = std::strtol(word, &end, 10);
    if (compiled / 10 == architecture / 10 && compiled <= architecture) return true;
    if (end == word) break;
  }
  return false;
}

bool uses_tensor_cores(const Attention& attention) { return size_of(attention.dtype) == 2; }

Status check_device(const Attention& attention, const Device& device) {
  const int found = device.architecture;
  const bool needs_hopper = attention.architecture == kHopper;
  if (found < 80 || (needs_hopper && found != kHopper)) {
    return unsupported("this GPU has compute capability ", found / 10, ".", found % 10,
                       needs_hopper
                           ? ", but implementation=\"sm90\" needs 9.0. Pass None."
                           : ", but the kernels need 8.0 or later. Pass implementation=\"xla\".");
  }
  if (is_compiled_for(found)) return {};
  return unsupported("this build has kernels for compute capabilities " JAXFLASH_CUDA_ARCHS
                     ", not this GPU's. In the jaxflash source folder, run: JAXFLASH_CUDA_ARCHS=",
                     found, " pip install .");
}

Status check_head_sizes(const Attention& attention) {
  const int multiple = uses_tensor_cores(attention) ? 8 : 1;
  for (const int size : {attention.shape.head_size, attention.shape.value_size}) {
    if (size < 1 || size > kLargestHead || size % multiple != 0) {
      return invalid_argument("on a GPU, head sizes of this dtype must be multiples of ", multiple,
                              " from ", multiple, " to ", kLargestHead, ", but got ", size);
    }
  }
  return {};
}

// A buffer that came through DLPack may start anywhere. So may a slice, which XLA passes in place:
// Python prevents that for these arrays, and kernels read the others one element at a time.
Status check_alignment(const Attention& attention, std::initializer_list<const void*> others) {
  const std::initializer_list<const void*> shared{attention.query.data, attention.key.data,
                                                  attention.value.data, attention.score.bias.data,
                                                  attention.mask.array.data};
  for (const auto& arrays : {shared, others}) {
    for (const void* data : arrays) {
      if (reinterpret_cast<uintptr_t>(data) % 16 != 0) {
        return invalid_argument("arrays on a GPU must start on a 16-byte boundary; pass a copy");
      }
    }
  }
  return {};
}

template <class Call>
Status run(const Call& call, Stream stream,
           Status (*exact)(const Call&, const Prepared&, const Queue&)) {
  Queue queue{.stream = stream};
  JAXFLASH_TRY(find_current(queue.device));
  JAXFLASH_TRY(check_device(call.attention, queue.device));
  if (is_empty(call.attention.shape)) return run_empty(call, queue);
  JAXFLASH_TRY(check_head_sizes(call.attention));
  Prepared prepared;
  JAXFLASH_TRY(prepare(call, queue, prepared));
  if (!uses_tensor_cores(call.attention)) return exact(call, prepared, queue);
  const auto run_family = [&](auto family) { return family.run(call, prepared, queue); };
#ifdef JAXFLASH_HAS_SM90  // Otherwise `check_device` has refused every Hopper GPU.
  const int architecture =
      call.attention.architecture ? call.attention.architecture : queue.device.architecture;
  if (architecture == kHopper) return with_family<sm90::Family>(call.attention, run_family);
#endif
  return with_family<sm80::Family>(call.attention, run_family);
}

}  // namespace

Status forward(const ForwardCall& call, Stream stream) {
  JAXFLASH_TRY(check_alignment(call.attention, {call.output.data}));
  return run(call, stream, exact::forward);
}

Status backward(const BackwardCall& call, Stream stream) {
  JAXFLASH_TRY(check_alignment(
      call.attention, {call.output.data, call.output_cotangent.data, call.query_gradient.data,
                       call.key_gradient.data, call.value_gradient.data}));
  return run(call, stream, exact::backward);
}

}  // namespace jaxflash::cuda
