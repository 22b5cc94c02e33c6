#include "cuda/launch/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <iterator>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "cuda/kernels/sm90/tensor_map.h"
#include "cuda/launch/decode.h"
#include "cuda/launch/fill.h"
#include "cuda/launch/isolation.h"
#include "cuda/launch/mods.h"
#include "cuda/launch/prepass.h"
#include "cuda/launch/schedule.h"
#include "cuda/launch/simt.h"
#include "cuda/launch/sm80/family.h"
#include "cuda/launch/sm80/large.h"
#include "cuda/launch/sm90/family.h"
#include "cuda/launch/sm90/float32.h"
#include "cuda/launch/sm90/fp8.h"
#include "cuda/launch/sm90/large.h"
#include "cuda/launch/tangent.h"
#include "host/architectures.h"

namespace jaxflash::cuda {
namespace {

constexpr int kFewestTileRows = 32;
constexpr int kHopper = 90;
constexpr int kFirstDriverForGraphs = 12030;  // that can capture a dependent launch

// Zero if the driver does not say.
int driver_version() {
  static const int version = [] {
    int found = 0;
    return cudaDriverGetVersion(&found) == cudaSuccess ? found : 0;
  }();
  return version;
}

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
  // Later chips may run PTX that was compiled for an earlier one, and so lacks the wait.
  device.has_dependent_launch = device.architecture >= kHopper &&
                                device.architecture < kFirstUnknownArchitecture &&
                                driver_version() >= kFirstDriverForGraphs;
  JAXFLASH_TRY(read(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.shared_bytes));
  // Lets the tests run a consumer card's tiles on any GPU.
  if (std::getenv("_JAXFLASH_SMALL_TILES")) device.shared_bytes = sm80::kSmallBytes;
  return read(cudaDevAttrMultiProcessorCount, device.multiprocessors);
}

bool is_compiled_for(int architecture) {
  static const std::vector<int> built = [] {
    std::istringstream words(JAXFLASH_CUDA_ARCHS);
    return std::vector<int>(std::istream_iterator<int>(words), {});
  }();
  return std::ranges::any_of(built, [&](int target) { return serves(target, architecture); });
}

bool uses_tensor_cores(const Attention& attention) { return size_of(attention.dtype) <= 2; }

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

Status check_head_sizes(const Attention& attention, int multiple) {
  for (const auto [size, largest] : {std::pair{attention.shape.head_size, kLargestHead},
                                     std::pair{attention.shape.value_size, kLargestValue}}) {
    if (size < 1 || size > largest || size % multiple != 0) {
      return invalid_argument("on a GPU, head sizes of this dtype must be multiples of ", multiple,
                              " from ", multiple, " to ", largest, ", but got ", size);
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

Status find_queue(const Attention& attention, Target target, Queue& queue) {
  queue.stream = target.stream;
  queue.is_dry = target.is_dry;
  JAXFLASH_TRY(find_current(queue.device));
  return check_device(attention, queue.device);
}

bool is_on_hopper(const Attention& attention, const Device& device) {
  return (attention.architecture ? attention.architecture : device.architecture) == kHopper;
}

// Whether blocks that own keys can add up the query's gradient too.
bool can_accumulate(const BackwardCall& call, const Device& device) {
  const Attention& attention = call.attention;
  if (!uses_tensor_cores(attention) || call.deterministic || call.scale_gradient) return false;
  if (is_large(attention.shape)) return false;
  if (call.bias_gradient.data && has_option(attention, kSoftcap)) return false;
  return !is_on_hopper(attention, device) || sm90::can_accumulate(attention);
}

// Whether Hopper's kernels in 16 bits can load the call's keys.
[[maybe_unused]] bool suits_hopper(const Attention& attention, const Pages& pages,
                                   const Device& device) {
  return is_on_hopper(attention, device) && size_of(attention.key_dtype) == 2 &&
         (!pages.tables || pages.size() >= sm90::kSmallestPage || attention.is_invariant);
}

template <class Call>
Status run_on_tensor_cores(const Call& call, const Prepass& prepass, const Queue& queue) {
  const Attention& attention = call.attention;
  const bool has_large_heads = is_large(attention.shape);
#ifdef JAXFLASH_HAS_SM90  // Otherwise `check_device` has refused every Hopper GPU.
  if (suits_hopper(attention, prepass.plan.pages, queue.device)) {
    if (!has_large_heads) return sm90::run(call, prepass, queue);
    if (sm90::takes_large(call)) return sm90::run_large(call, prepass, queue);
  }
  if constexpr (std::is_same_v<Call, ForwardCall>) {
    if (is_on_hopper(attention, queue.device) && attention.dtype == DType::kFloat8 &&
        !has_large_heads && sm90::takes_fp8(attention, prepass.spare)) {
      return sm90::run_fp8(call, prepass, queue);
    }
  }
#endif
  if (has_large_heads) return sm80::run_large(call, prepass, queue);
  return with_family<sm80::Family>(attention,
                                   [&](auto family) { return family.run(call, prepass, queue); });
}

// In a paged call, sequences with more queries go to the forward kernels.
int most_split_queries(const Attention& attention, const Device& device) {
  if (attention.is_invariant) return 0;
  return decode::has_whole_pieces(attention) ? decode::most_queries(attention, device)
                                             : attention.shape.queries;
}

// For a call with keys.
decode::SplitKvKernel splitkv_for(const Attention& attention, [[maybe_unused]] const Pages& pages,
                                  const Device& device) {
#ifdef JAXFLASH_HAS_SM90
  if (is_large(attention.shape) && decode::has_whole_pieces(attention) &&
      suits_hopper(attention, pages, device)) {
    return sm90::large_splitkv();
  }
#endif
  return decode::portable_kernel(attention, device);
}

template <class Call>
using Kernels = Status (*)(const Call&, const Prepass&, const Queue&);

// See cuda/launch/isolation.h. A workspace with no room for the copies allows only the first run.
template <class Call>
Status run_isolated(const Call& call, Prepass prepass, Kernels<Call> kernels, const Queue& queue) {
  WorkspaceAllocator allocator(prepass.spare);
  const Call second = on_copies(call, allocator);
  if (!allocator.check_size().ok()) return kernels(call, prepass, queue);
  prepass.spare = allocator.take_rest();
  int* const is_spoiled = prepass.is_spoiled = prepass.counters + 2 * kRunCounters;
  JAXFLASH_TRY(kernels(call, prepass, queue.followed()));
  JAXFLASH_TRY(inspect_results(call, is_spoiled, queue.followed()));
  const Queue again = queue.only_if(is_spoiled);
  JAXFLASH_TRY(make_copies(call, second, again.followed()));
  prepass.counters += kRunCounters;
  prepass.is_spoiled = nullptr;
  prepass.plan.zeroes_hidden_pairs = true;
  return kernels(second, prepass, again);
}

template <class Call>
Status run(Call call, const Mods& mods, Target target, Kernels<Call> on_fma_units) {
  constexpr bool kIsForward = std::is_same_v<Call, ForwardCall>;
  Attention& attention = call.attention;
  Queue queue;
  JAXFLASH_TRY(find_queue(attention, target, queue));
  if constexpr (!kIsForward) {
    JAXFLASH_TRY(
        clear_capture_gradients(mods, real_type(attention.dtype), queue, call.adds_to_captures));
  }
  if (is_empty(attention.shape)) return run_empty(call, queue);
  JAXFLASH_TRY(check_head_sizes(attention, uses_tensor_cores(attention) ? 8 : 1));
  ModBlocks blocks;
  JAXFLASH_TRY(start_mods(mods, kIsForward ? Strips::kForward : Strips::kBackward, attention,
                          call.workspace, queue, blocks));
  Prepass prepass;
  if constexpr (kIsForward) {
    if (!uses_tensor_cores(attention) && has_option(attention, kDescales)) {
      return invalid_argument("on a GPU, descales need tokens of 8 or 16 bits");
    }
    queue = with_modes(queue, call);
    if (decode::suits(call, queue.device)) {
      WorkspaceAllocator allocator(call.workspace);
      return decode::run(splitkv_for(attention, {}, queue.device), call,
                         {.split_queries = attention.shape.queries, .mod_blocks = blocks}, {},
                         allocator, queue);
    }
    JAXFLASH_TRY(run_prepasses(call, queue, prepass));
  } else {
    if (!can_accumulate(call, queue.device)) call.query_accumulator = nullptr;
    const bool orders_dq = call.query_accumulator && is_on_hopper(attention, queue.device) &&
                           sm90::orders_dq(attention);
    JAXFLASH_TRY(run_prepasses(call, orders_dq, queue, prepass));
  }
  prepass.plan.mod_blocks = blocks;
  JAXFLASH_TRY(classify_blocks(attention, prepass.plan, queue));
  Kernels<Call> kernels = uses_tensor_cores(attention) ? run_on_tensor_cores<Call> : on_fma_units;
#ifdef JAXFLASH_HAS_SM90
  if (is_on_hopper(attention, queue.device) && sm90::float32::takes(attention)) {
    kernels = sm90::float32::run;
  }
#endif
  return attention.mask.queries.segments ? run_isolated(call, prepass, kernels, queue)
                                         : kernels(call, prepass, queue);
}

}  // namespace

// With one GPU, kernels load as they are first launched, which takes less time and memory.
void initialize() {
  static const bool has_several = [] {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 1;
  }();
  int ordinal = 0;
  if (!has_several || cudaGetDevice(&ordinal) != cudaSuccess) return;
  static std::mutex mutex;
  static std::set<int> loaded;
  const std::lock_guard lock(mutex);
  if (loaded.insert(ordinal).second) load_kernels();
}

Status forward(const ForwardCall& call, const Mods& mods, Target target) {
  JAXFLASH_TRY(check_alignment(call.attention, {call.output.data, call.output_remainder.data}));
  return run(call, mods, target, simt::forward);
}

Status backward(const BackwardCall& call, const Mods& mods, Target target) {
  JAXFLASH_TRY(check_alignment(
      call.attention,
      {call.output.data, call.output_remainder.data, call.output_cotangent.data,
       call.query_gradient.data, call.key_gradient.data, call.value_gradient.data}));
  return run(call, mods, target, simt::backward);
}

Status tangent(const TangentCall& given, const Mods& mods, Target target) {
  TangentCall call = given;
  Attention& attention = call.backward.attention;
  JAXFLASH_TRY(check_alignment(attention, {call.query_tangent.data, call.key_tangent.data,
                                           call.value_tangent.data, call.output_tangent.data}));
  Queue queue;
  JAXFLASH_TRY(find_queue(attention, target, queue));
  if (!uses_tensor_cores(attention) || attention.shape.value_size > kLargestTangentValue ||
      is_large(attention.shape)) {
    return invalid_argument("tangents need 16 bits, and values of size ", kLargestTangentValue,
                            " at most, with heads of ", kLargestUsualHead);
  }
  if (is_empty(attention.shape)) return run_empty(call, queue);
  JAXFLASH_TRY(check_head_sizes(attention, 8));
  ModBlocks blocks;
  JAXFLASH_TRY(
      start_mods(mods, Strips::kForward, attention, call.backward.workspace, queue, blocks));
  Prepass prepass;
  JAXFLASH_TRY(run_prepasses(call, queue, prepass));
  prepass.plan.mod_blocks = blocks;
  JAXFLASH_TRY(classify_blocks(attention, prepass.plan, queue));
  Kernels<TangentCall> kernels = sm80::run_tangent;
#ifdef JAXFLASH_HAS_SM90
  if (is_on_hopper(attention, queue.device) &&
      attention.shape.head_size <= sm90::kLargestTangentHead) {
    kernels = sm90::run_tangent;
  }
#endif
  return attention.mask.queries.segments ? run_isolated(call, prepass, kernels, queue)
                                         : kernels(call, prepass, queue);
}

// Sequences with few queries have their keys split. The others go to the forward kernels, as a call
// whose mask reads the lengths and offsets that the split's first kernel leaves.
Status paged(const PagedCall& given, const Mods& mods, Target target) {
  ForwardCall call = given.forward;
  Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  Queue queue;
  JAXFLASH_TRY(find_queue(attention, target, queue));
  if (shape.queries == 0 || shape.heads == 0 || (shape.batch == 0 && !given.query_starts))
    return {};
  JAXFLASH_TRY(check_head_sizes(attention, 1));
  if (decode::has_whole_pieces(attention))
    JAXFLASH_TRY(check_alignment(attention, {call.output.data}));
  if (given.pages.count >= INT32_MAX >> given.pages.shift) {
    return unsupported(given.pages.count, " pages of ", given.pages.size(), " tokens are too many");
  }

  const bool has_keys = given.key_starts || given.pages.count > 0;
  const bool has_pairs = !is_empty(shape) && has_keys;
  if (attention.is_invariant && uses_tensor_cores(attention) &&
      !decode::has_whole_pieces(attention)) {
    return invalid_argument("on a GPU, batch_invariant needs heads of a multiple of 16 bytes");
  }
  Prepass prepass;
  Plan& plan = prepass.plan;
  plan.pages = given.pages;
  plan.split_queries = has_pairs ? most_split_queries(attention, queue.device) : shape.queries;
  const bool prefills = shape.queries > plan.split_queries;

  JAXFLASH_TRY(start_mods(mods, given.query_starts ? Strips::kRagged : Strips::kPaged, attention,
                          call.workspace, queue, plan.mod_blocks));
  queue = with_modes(queue, call);
  WorkspaceAllocator allocator(call.workspace);
  decode::Sequences sequences{given.query_starts};
  prepass.counters = sequences.counter = allocator.take<int>(1);
  attention.mask.query_offsets = sequences.offsets = allocator.take<int32_t>(shape.batch);
  if (given.query_starts) {
    plan.query_starts = sequences.starts = allocator.take<int32_t>(shape.batch + 1);
    attention.mask.queries.lengths = sequences.lengths = allocator.take<int32_t>(shape.batch);
    plan.ragged_count = allocator.take<int>(1);
    plan.ragged_tiles = allocator.take<RaggedTile>(most_ragged_tiles(shape, plan, kFewestTileRows));
  } else if (prefills) {
    plan.split_queries = 0;
  }
  if (given.key_starts) {
    sequences.given_key_starts = given.key_starts;
    sequences.given_contexts = attention.mask.keys.lengths;
    plan.key_starts = sequences.key_starts = allocator.take<int32_t>(shape.batch);
    attention.mask.keys.lengths = sequences.contexts = allocator.take<int32_t>(shape.batch);
  }
  const decode::SplitKvKernel splitkv = has_pairs
                                            ? splitkv_for(attention, plan.pages, queue.device)
                                            : decode::portable_kernel(attention, queue.device);
  JAXFLASH_TRY(decode::run(splitkv, call, plan, sequences, allocator, queue.followed(prefills)));
  if (!prefills) return {};
  JAXFLASH_TRY(classify_blocks(attention, plan, queue));
  return uses_tensor_cores(attention) ? run_on_tensor_cores(call, prepass, queue)
                                      : simt::forward(call, prepass, queue);
}

}  // namespace jaxflash::cuda
