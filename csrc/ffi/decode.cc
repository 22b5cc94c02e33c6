#include "ffi/decode.h"

#include <bit>
#include <limits>
#include <string>
#include <string_view>

#include "core/verifier.h"

namespace jaxflash::ffi {
namespace {

constexpr int64_t kMaxOffset = int64_t{1} << 34;
constexpr int kLargestPage = 256;

template <class Value>
Status read(const Frame& frame, std::string_view name, Value& value) {
  const auto found = frame.attributes.get<Value>(name);
  if (!found.has_value()) {
    return invalid_argument("attribute ", name,
                            " is missing or of the wrong type: ", found.error().message());
  }
  value = found.value();
  return {};
}

template <class Value>
Status read(const Frame& frame, std::string_view name, Value& value, Value low, Value high) {
  JAXFLASH_TRY(read(frame, name, value));
  if (low <= value && value <= high) return {};
  return invalid_argument(name, " is ", value, ", expected ", low, " to ", high);
}

Status read_buffers(const Frame& frame, Pass pass, Buffers& buffers) {
  std::string_view operands, results;
  JAXFLASH_TRY(read(frame, "operands", operands));
  JAXFLASH_TRY(read(frame, "results", results));
  return buffers.read(pass, frame.platform, operands, frame.operands, results, frame.results);
}

bool divides(int64_t divisor, int64_t count) {
  return count == 0 || (divisor > 0 && count % divisor == 0);
}

Status read_bias_view(const Frame& frame, const Buffers& buffers, const std::string& name,
                      BiasView& array) {
  int64_t repeat = 0;
  JAXFLASH_TRY(read<int64_t>(frame, name + "_batch_repeat", repeat, 0, kMaxAxis));
  if (!buffers.has(name)) return {};
  array = buffers.pairs(name);
  array.batch_repeat = static_cast<int>(repeat);
  const int batch = buffers.shape().batch;
  if (divides(array.batch * repeat, batch)) return {};
  return invalid_argument(name, " has ", array.batch, " entries, each repeated ", repeat,
                          " times, which does not divide the batch of ", batch);
}

Tokens tokens_of(const Buffers& buffers, const std::string& side, int count) {
  return {count, buffers.data<int32_t>(side + "_lengths"),
          buffers.data<int32_t>(side + "_segments"), buffers.data<int32_t>(side + "_shifts")};
}

Status read_window(const Frame& frame, const Buffers& buffers, Mask& mask) {
  mask.windows = buffers.data<int32_t>("windows");
  JAXFLASH_TRY(read<int64_t>(frame, "window_left", mask.window_left, 0, kOpenWindow));
  return read<int64_t>(frame, "window_right", mask.window_right, 0, kOpenWindow);
}

Status read_mask(const Frame& frame, const Buffers& buffers, Mask& mask) {
  mask.queries = tokens_of(buffers, "query", buffers.shape().queries);
  mask.keys = tokens_of(buffers, "key", buffers.shape().keys);
  mask.query_offsets = buffers.data<int32_t>("query_offsets");
  JAXFLASH_TRY(read<int64_t>(frame, "query_offset", mask.query_offset, -kMaxOffset, kMaxOffset));
  return read_bias_view(frame, buffers, "mask", mask.array);
}

Descales descales_of(const Buffers& buffers, std::string_view name) {
  if (!buffers.has(name)) return {};
  const int heads = buffers.extent(name, 1);
  return {buffers.data(name), buffers.extent(name, 0) > 1 ? heads : 0, heads > 1 ? 1 : 0};
}

Status read_score(const Frame& frame, const Buffers& buffers, Score& score) {
  buffers.point(score);
  score.score_descales = descales_of(buffers, "score_descales");
  score.value_descales = descales_of(buffers, "value_descales");
  JAXFLASH_TRY(read(frame, "scale", score.scale));
  JAXFLASH_TRY(read(frame, "softcap", score.softcap));
  if (score.softcap >= 0 && score.softcap < std::numeric_limits<double>::infinity()) return {};
  return invalid_argument("softcap is ", score.softcap, ", expected 0 or a positive number");
}

Status read_bias(const Frame& frame, const Buffers& buffers, Score& score) {
  if (buffers.has("bias")) score.bias_dtype = buffers.dtype("bias");
  return read_bias_view(frame, buffers, "bias", score.bias);
}

Status read_dropout(const Frame& frame, const Buffers& buffers, Dropout& dropout) {
  double rate = 0;
  JAXFLASH_TRY(read(frame, "dropout_rate", rate));
  if (!(rate >= 0 && rate < 1)) {
    return invalid_argument("dropout_rate is ", rate, ", expected at least 0 and less than 1");
  }
  if (buffers.has("dropout_seeds")) {
    dropout = {buffers.data<uint32_t>("dropout_seeds"), static_cast<uint32_t>(rate * 0x1p32),
               1 / (1 - rate)};
  }
  return {};
}

Status read_architecture(const Frame& frame, int& architecture) {
  int64_t found = 0;
  JAXFLASH_TRY(read(frame, "architecture", found));
  architecture = static_cast<int>(found);
  if (found == 0 || found == 80 || found == 90) return {};
  return invalid_argument("architecture is ", found, ", expected 0, 80 or 90");
}

// What every pass has. `key` and `value` name the buffers that hold those.
Status read_common(const Frame& frame, const Buffers& buffers, std::string_view key,
                   std::string_view value, Attention& attention) {
  const Shape shape = attention.shape = buffers.shape();
  if (!divides(shape.key_heads, shape.heads)) {
    return invalid_argument(key, " has ", shape.key_heads,
                            " heads, which do not divide the query's ", shape.heads);
  }
  attention.dtype = buffers.dtype("query");
  attention.key_dtype = buffers.dtype(key);
  attention.query = buffers.tokens("query");
  attention.key = buffers.tokens(key);
  attention.value = buffers.tokens(value);
  if (frame.attributes.contains("batch_invariant")) {
    JAXFLASH_TRY(read(frame, "batch_invariant", attention.is_invariant));
  }
  JAXFLASH_TRY(read_architecture(frame, attention.architecture));
  JAXFLASH_TRY(read_window(frame, buffers, attention.mask));
  return read_score(frame, buffers, attention.score);
}

Status read_attention(const Frame& frame, const Buffers& buffers, Attention& attention) {
  JAXFLASH_TRY(read_common(frame, buffers, "key", "value", attention));
  if (buffers.has("output_remainder") && size_of(attention.dtype) != 2) {
    return invalid_argument("output_remainder needs a query of 16 bits");
  }
  for (const char* name : {"bias", "mask", "dropout_seeds"}) {
    if (attention.dtype == DType::kFloat8 && buffers.has(name)) {
      return invalid_argument("a call with an F8E4M3FN query takes no ", name);
    }
  }
  if (attention.is_invariant &&
      (attention.dtype == DType::kFloat8 || buffers.has("dropout_seeds"))) {
    return invalid_argument("batch_invariant takes no dropout_seeds, and no F8E4M3FN query");
  }
  JAXFLASH_TRY(read_mask(frame, buffers, attention.mask));
  JAXFLASH_TRY(read_bias(frame, buffers, attention.score));
  return read_dropout(frame, buffers, attention.dropout);
}

Status read_program(const Frame& frame, std::string_view name, Purpose purpose, ScalarType real,
                    Mods& mods) {
  if (!frame.attributes.contains(name)) return {};
  xla::ffi::Span<const int64_t> words;
  JAXFLASH_TRY(read(frame, name, words));
  constexpr size_t kWords = sizeof(Instruction) / sizeof(int64_t);
  const size_t size = words.size() / kWords;
  if (words.size() % kWords != 0 || size == 0 || size > Program::kMaxSize) {
    return invalid_argument(name, " has ", words.size(), " words, expected ", kWords,
                            " for each of 1 to ", Program::kMaxSize, " instructions");
  }
  (purpose == Purpose::kMask ? mods.mask : mods.score) = {
      reinterpret_cast<const Instruction*>(words.begin()), static_cast<int>(size)};
  const Flaw flaw = Verifier(mods, purpose, real).run();
  if (!flaw.reason) return {};
  return invalid_argument("instruction ", flaw.index, " of ", name, " ", flaw.reason);
}

Status read_mods(const Frame& frame, const Buffers& buffers, Purpose of_score, Mods& mods) {
  JAXFLASH_TRY(buffers.read_captures(mods));
  const ScalarType real = real_scalar(buffers.dtype("query"));
  JAXFLASH_TRY(read_program(frame, "mask_program", Purpose::kMask, real, mods));
  JAXFLASH_TRY(read_program(frame, "score_program", of_score, real, mods));
  if (!mods.capture_count || mods.mask.size || mods.score.size) return {};
  return invalid_argument("capture_0 needs a mask_program or a score_program");
}

void read_results(const Buffers& buffers, ForwardCall& call) {
  call.output = buffers.tokens("output");
  call.lse = buffers.data("lse");
  call.max_logits = buffers.data("max_logits");
  call.output_remainder = buffers.tokens("output_remainder");
  call.lse_remainder = buffers.data("lse_remainder");
  call.workspace = {buffers.data("workspace"), buffers.bytes("workspace")};
}

Status read_pages(const Buffers& buffers, Pages& pages) {
  if (!buffers.has("block_tables")) return invalid_argument("block_tables is missing");
  const unsigned size = buffers.extent("key_cache", 1);
  if (!std::has_single_bit(size) || size > kLargestPage) {
    return invalid_argument("key_cache has pages of ", size,
                            " tokens, expected a power of two from 1 to ", kLargestPage);
  }
  pages = {buffers.data<int32_t>("block_tables"), buffers.extent("block_tables", 1),
           buffers.extent("key_cache", 0), std::countr_zero(size)};
  return {};
}

Status check_gradient_heads(Platform platform, const Shape& shape, int heads) {
  if (heads == shape.key_heads) return {};
  if (platform == Platform::kCpu) {
    return invalid_argument("key_gradient has ", heads, " heads, expected ", shape.key_heads);
  }
  if (divides(shape.key_heads, heads) && divides(heads, shape.heads)) return {};
  return invalid_argument("key_gradient has ", heads, " heads, expected a multiple of ",
                          shape.key_heads, " that divides ", shape.heads);
}

}  // namespace

Status decode(const Frame& frame, ForwardCall& call, Mods& mods) {
  Buffers buffers;
  JAXFLASH_TRY(read_buffers(frame, Pass::kForward, buffers));
  JAXFLASH_TRY(read_mods(frame, buffers, Purpose::kScore, mods));
  read_results(buffers, call);
  return read_attention(frame, buffers, call.attention);
}

Status decode(const Frame& frame, PagedCall& call, Mods& mods) {
  Buffers buffers;
  JAXFLASH_TRY(read_buffers(frame, Pass::kPaged, buffers));
  JAXFLASH_TRY(read_mods(frame, buffers, Purpose::kScore, mods));
  read_results(buffers, call.forward);
  Attention& attention = call.forward.attention;
  const char* const values = buffers.has("value_cache") ? "value_cache" : "key_cache";
  JAXFLASH_TRY(read_common(frame, buffers, "key_cache", values, attention));
  if (attention.shape.value_size > attention.value.width) {
    return invalid_argument("with no value_cache, the output's size ", attention.shape.value_size,
                            " must not exceed key_cache's ", attention.value.width);
  }
  attention.mask.queries = {attention.shape.queries};
  attention.mask.keys = {attention.shape.keys, buffers.data<int32_t>("context_lengths")};
  call.query_starts = buffers.data<int32_t>("query_starts");
  call.key_starts = buffers.data<int32_t>("key_starts");
  if (!buffers.has("key_starts")) return read_pages(buffers, call.pages);
  if (buffers.has("block_tables") || buffers.extent("key_cache", 0) != 1) {
    return invalid_argument("key_starts needs caches of one page, and no block_tables");
  }
  return {};
}

Status decode(const Frame& frame, BackwardCall& call, Mods& mods) {
  Buffers buffers;
  JAXFLASH_TRY(read_buffers(frame, Pass::kBackward, buffers));
  JAXFLASH_TRY(read_mods(frame, buffers, Purpose::kScoreAndGradients, mods));
  JAXFLASH_TRY(read_attention(frame, buffers, call.attention));
  JAXFLASH_TRY(read(frame, "deterministic", call.deterministic));
  call.output = buffers.tokens("output");
  call.lse = buffers.data("lse");
  call.output_remainder = buffers.tokens("output_remainder");
  call.lse_remainder = buffers.data("lse_remainder");
  call.output_cotangent = buffers.tokens("output_cotangent");
  call.lse_cotangent = buffers.data("lse_cotangent");
  call.query_gradient = buffers.tokens("query_gradient");
  call.key_gradient = buffers.tokens("key_gradient");
  call.value_gradient = buffers.tokens("value_gradient");
  call.scale_gradient = buffers.data("scale_gradient");
  call.workspace = {buffers.data("workspace"), buffers.bytes("workspace")};
  call.query_accumulator = buffers.data("query_accumulator");

  const Shape& shape = call.attention.shape;
  if (buffers.has("key_gradient")) {
    JAXFLASH_TRY(check_gradient_heads(frame.platform, shape, call.key_gradient.heads));
  }
  if (buffers.has("bias_gradient")) {
    const BiasView& bias = call.attention.score.bias;
    call.bias_gradient = bias;
    call.bias_gradient.data = buffers.data("bias_gradient");
    const bool broadcast = bias.batch < shape.batch || bias.heads < shape.heads ||
                           bias.queries < shape.queries || bias.keys < shape.keys;
    if (call.deterministic && broadcast) {
      return invalid_argument("the gradient of a broadcast bias cannot be deterministic");
    }
  }
  return {};
}

Status decode(const Frame& frame, TangentCall& call, Mods& mods) {
  Buffers buffers;
  JAXFLASH_TRY(read_buffers(frame, Pass::kTangent, buffers));
  JAXFLASH_TRY(read_mods(frame, buffers, Purpose::kScoreAndGradients, mods));
  call.backward.lse = buffers.data("lse");
  call.backward.lse_remainder = buffers.data("lse_remainder");
  call.backward.workspace = {buffers.data("workspace"), buffers.bytes("workspace")};
  call.query_tangent = buffers.tokens("query_tangent");
  call.key_tangent = buffers.tokens("key_tangent");
  call.value_tangent = buffers.tokens("value_tangent");
  call.output_tangent = buffers.tokens("output_tangent");
  call.lse_tangent = buffers.data("lse_tangent");
  return read_attention(frame, buffers, call.backward.attention);
}

xla::ffi::Error to_error(const Status& status) {
  using xla::ffi::ErrorCode;
  switch (status.code()) {
    case Status::Code::kOk:
      return xla::ffi::Error::Success();
    case Status::Code::kInvalidArgument:
      return {ErrorCode::kInvalidArgument, status.message()};
    case Status::Code::kUnsupported:
      return {ErrorCode::kUnimplemented, status.message()};
    case Status::Code::kInternal:
      break;
  }
  return {ErrorCode::kInternal, status.message()};
}

}  // namespace jaxflash::ffi
