#include "ffi/buffers.h"

#include <algorithm>
#include <sstream>
#include <string>
#include <type_traits>

namespace jaxflash::ffi {
namespace {

using xla::ffi::AnyBuffer;
using xla::ffi::DataType;

constexpr std::string_view kCapture = "capture_";
constexpr std::string_view kGradient = "_gradient";

enum class Type {
  kQuery,
  kQuerys,
  kQuerysOrFloat8,
  kKeyCaches,
  kOutput,
  kReal,
  kQuerysOrReal,
  kBool,
  kRemainder,
  kInt32,
  kUInt32,
  kUInt8
};

// What a buffer is to one pass. An option is an operand that may be absent.
enum Role { kUnused, kOperand, kOption, kResult, kOptionalResult };

bool is_optional(Role role) { return role == kOption || role == kOptionalResult; }
bool is_result(Role role) { return role == kResult || role == kOptionalResult; }

template <class Items>
std::string joined(const Items& items, const char* separator) {
  std::ostringstream text;
  const char* before = "";
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

}  // namespace

// Each letter of `axes` is an axis, whose size the first buffer to have it fixes. They are those of
// `LAYOUTS` in _core/operands.py, where a paged call's B is called Q, and:
//   a small letter   its capital, or else 1       *   any size
//   A                B, or 1 with query_starts    U   T rounded up to 16
//   G                the key gradients' heads
// An `axes` that begins with '=' means the shape of the buffer named by the rest.
struct Buffers::Row {
  std::string_view name;
  std::string_view axes;
  Type type;
  Role forward;
  Role backward;
  Role paged;
  Role tangent;
  std::string_view needs = "";
  bool only_cuda = false;
  const void* Score::* member = nullptr;  // through which the score rule reads it

  // A real operand that every pass may have.
  static constexpr Row of_score(std::string_view name, std::string_view axes,
                                const void* Score::* member) {
    return {name, axes, Type::kReal, kOption, kOption, kOption, kOption, "", false, member};
  }

  Role role(Pass pass, Platform platform) const {
    if (only_cuda && platform != Platform::kCuda) return kUnused;
    return std::array{forward, backward, paged, tangent}[static_cast<int>(pass)];
  }
};

const Buffers::Row Buffers::kTable[] = {
    {"query", "ATNH", Type::kQuery, kOperand, kOperand, kOperand, kOperand},
    {"key", "BSKH", Type::kQuerys, kOperand, kOperand, kUnused, kOperand},
    {"value", "BSKV", Type::kQuerys, kOperand, kOperand, kUnused, kOperand},
    {"key_cache", "PRKH", Type::kQuerysOrFloat8, kUnused, kUnused, kOperand, kUnused},
    {"value_cache", "PRKV", Type::kKeyCaches, kUnused, kUnused, kOption, kUnused},
    {"block_tables", "BM", Type::kInt32, kUnused, kUnused, kOption, kUnused},
    {"key_starts", "B", Type::kInt32, kUnused, kUnused, kOption, kUnused, "query_starts", true},
    {"context_lengths", "B", Type::kInt32, kUnused, kUnused, kOperand, kUnused},
    {"query_starts", "E", Type::kInt32, kUnused, kUnused, kOption, kUnused},
    {"bias", "*nts", Type::kQuerysOrReal, kOption, kOption, kUnused, kOption},
    {"mask", "*nts", Type::kBool, kOption, kOption, kUnused, kOption},
    Row::of_score("scales", "B", &Score::scales),
    Row::of_score("alibi_slopes", "BN", &Score::alibi_slopes),
    Row::of_score("sinks", "BN", &Score::sinks),
    {"score_descales", "bk", Type::kReal, kOption, kUnused, kOption, kUnused},
    {"value_descales", "bk", Type::kReal, kOption, kUnused, kOption, kUnused},
    {"query_offsets", "B", Type::kInt32, kOption, kOption, kUnused, kOption},
    {"query_lengths", "B", Type::kInt32, kOption, kOption, kUnused, kOption},
    {"key_lengths", "B", Type::kInt32, kOption, kOption, kUnused, kOption},
    {"windows", "BW", Type::kInt32, kOption, kOption, kOption, kOption},
    {"query_segments", "BT", Type::kInt32, kOption, kOption, kUnused, kOption, "key_segments"},
    {"key_segments", "BS", Type::kInt32, kOption, kOption, kUnused, kOption, "query_segments"},
    {"query_shifts", "BT", Type::kInt32, kOption, kOption, kUnused, kOption,
     "key_shifts,query_segments"},
    {"key_shifts", "BS", Type::kInt32, kOption, kOption, kUnused, kOption, "query_shifts"},
    {"dropout_seeds", "BNW", Type::kUInt32, kOption, kOption, kUnused, kOption},
    {"output", "ATNV", Type::kOutput, kResult, kOperand, kResult, kUnused},
    {"lse", "ANT", Type::kReal, kResult, kOperand, kResult, kOperand},
    {"max_logits", "ANT", Type::kReal, kOptionalResult, kUnused, kOptionalResult, kUnused},
    {"output_remainder", "ATNV", Type::kRemainder, kOptionalResult, kOption, kUnused, kUnused},
    {"lse_remainder", "ANT", Type::kReal, kOptionalResult, kOption, kUnused, kOption},
    {"output_cotangent", "BTNV", Type::kQuerys, kUnused, kOperand, kUnused, kUnused},
    {"lse_cotangent", "BNT", Type::kReal, kUnused, kOption, kUnused, kUnused},
    {"query_gradient", "BTNH", Type::kQuerys, kUnused, kOptionalResult, kUnused, kUnused},
    {"key_gradient", "BSGH", Type::kQuerys, kUnused, kOptionalResult, kUnused, kUnused,
     "value_gradient"},
    {"value_gradient", "BSGV", Type::kQuerys, kUnused, kOptionalResult, kUnused, kUnused,
     "key_gradient"},
    {"bias_gradient", "=bias", Type::kReal, kUnused, kOptionalResult, kUnused, kUnused, "bias"},
    {"scale_gradient", "BNT", Type::kReal, kUnused, kOptionalResult, kUnused, kUnused},
    {"query_tangent", "BTNH", Type::kQuerys, kUnused, kUnused, kUnused, kOperand},
    {"key_tangent", "BSKH", Type::kQuerys, kUnused, kUnused, kUnused, kOperand},
    {"value_tangent", "BSKV", Type::kQuerys, kUnused, kUnused, kUnused, kOperand},
    {"output_tangent", "BTNV", Type::kQuerys, kUnused, kUnused, kUnused, kResult},
    {"lse_tangent", "BNT", Type::kReal, kUnused, kUnused, kUnused, kResult},
    {"workspace", "*", Type::kUInt8, kResult, kResult, kResult, kResult, "", true},
    {"query_accumulator", "BNUH", Type::kReal, kUnused, kOptionalResult, kUnused, kUnused,
     "query_gradient,key_gradient", true},
};

namespace {

std::vector<std::string_view> split(std::string_view names) {
  std::vector<std::string_view> parts;
  while (!names.empty()) {
    const size_t length = std::min(names.find(','), names.size());
    parts.push_back(names.substr(0, length));
    names.remove_prefix(std::min(length + 1, names.size()));
  }
  return parts;
}

}  // namespace

template <class List>
Status Buffers::add(std::string_view names, const List& list) {
  constexpr bool kResults = std::is_same_v<List, xla::ffi::RemainingRets>;
  const char* kind = kResults ? "result" : "operand";
  const std::vector<std::string_view> parts = split(names);
  if (parts.size() != list.size()) {
    return invalid_argument("got ", list.size(), " ", kind, "s for the ", parts.size(), " names '",
                            names, "'");
  }
  for (size_t index = 0; index < parts.size(); ++index) {
    const std::string_view name = parts[index];
    const bool known = std::any_of(std::begin(kTable), std::end(kTable), [&](const Row& row) {
      const Role role = row.role(pass_, platform_);
      return row.name == name && role != kUnused && is_result(role) == kResults;
    });
    const bool is_capture = name.starts_with(kCapture) && name.ends_with(kGradient) == kResults &&
                            (!kResults || pass_ == Pass::kBackward);
    if (!known && !is_capture) {
      return invalid_argument("this call takes no ", kind, " named '", name, "'");
    }
    if (has(name)) return invalid_argument(name, " is given twice");
    auto buffer = list.template get<AnyBuffer>(index);
    if (!buffer.has_value()) return invalid_argument(name, ": ", buffer.error().message());
    if constexpr (kResults) {
      buffers_.push_back({name, *buffer.value()});
    } else {
      buffers_.push_back({name, buffer.value()});
    }
  }
  return {};
}

Status Buffers::read(Pass pass, Platform platform, std::string_view operand_names,
                     xla::ffi::RemainingArgs operands, std::string_view result_names,
                     xla::ffi::RemainingRets results) {
  pass_ = pass;
  platform_ = platform;
  JAXFLASH_TRY(add(operand_names, operands));
  JAXFLASH_TRY(add(result_names, results));

  sizes_.fill(-1);
  sizes_['W'] = 2;
  sizes_['A'] = 1;
  for (const Row& row : kTable) {
    const AnyBuffer* buffer = find(row.name);
    if (!buffer) {
      const Role role = row.role(pass, platform);
      if (role == kUnused || is_optional(role)) continue;
      return invalid_argument(row.name, " is missing");
    }
    for (std::string_view other : split(row.needs)) {
      if (!has(other)) return invalid_argument(row.name, " needs ", other);
    }
    JAXFLASH_TRY(check_type(row, *buffer));
    JAXFLASH_TRY(check_shape(row, *buffer));
  }
  return {};
}

std::vector<DataType> Buffers::allowed_types(const Row& row) const {
  constexpr DataType kFloat8 = DataType::F8E4M3FN;
  const DataType query = find("query")->element_type();
  const DataType real = query == DataType::F64 ? DataType::F64 : DataType::F32;
  switch (row.type) {
    case Type::kQuery:
      if (pass_ == Pass::kForward && platform_ == Platform::kCuda) {
        return {DataType::BF16, DataType::F16, DataType::F32, DataType::F64, kFloat8};
      }
      return {DataType::BF16, DataType::F16, DataType::F32, DataType::F64};
    case Type::kQuerys:
      return {query};
    case Type::kQuerysOrFloat8:
      return {query, kFloat8};
    case Type::kKeyCaches:
      return {find("key_cache")->element_type()};
    case Type::kOutput:
      return {query == kFloat8 ? DataType::BF16 : query};
    case Type::kReal:
      return {real};
    case Type::kQuerysOrReal:
      return query == real ? std::vector{real} : std::vector{query, real};
    case Type::kBool:
      return {DataType::PRED};
    case Type::kRemainder:
      return {DataType::S8};
    case Type::kInt32:
      return {DataType::S32};
    case Type::kUInt32:
      return {DataType::U32};
    case Type::kUInt8:
      return {DataType::U8};
  }
  return {};
}

Status Buffers::check_type(const Row& row, const AnyBuffer& buffer) const {
  const std::vector<DataType> allowed = allowed_types(row);
  if (std::find(allowed.begin(), allowed.end(), buffer.element_type()) != allowed.end()) return {};
  return invalid_argument(row.name, " has type ", joined(std::array{buffer.element_type()}, ""),
                          ", expected ", joined(allowed, " or "));
}

Status Buffers::check_shape(const Row& row, const AnyBuffer& buffer) {
  const AnyBuffer::Dimensions shape = buffer.dimensions();
  const auto refusal = [&](const auto&... reason) {
    return invalid_argument(row.name, " has shape [", joined(shape, ","), "], ", reason...);
  };
  if (row.axes.starts_with('=')) {
    if (shape == find(row.axes.substr(1))->dimensions()) return {};
    return refusal("expected that of ", row.axes.substr(1));
  }
  if (shape.size() != row.axes.size()) return refusal("expected ", row.axes.size(), " axes");
  if (row.axes == "*") return {};

  sizes_['U'] = round_up<int64_t>(sizes_['T'], 16);
  sizes_['E'] = sizes_['B'] + 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const char letter = row.axes[axis] == 'A' && !has("query_starts") ? 'B' : row.axes[axis];
    if (shape[axis] > kMaxAxis && letter != 'U' && letter != 'E') {
      return refusal("but no axis may be longer than ", kMaxAxis);
    }
    const bool broadcasts = letter >= 'a' && letter <= 'z';
    if (letter == '*' || (broadcasts && shape[axis] == 1)) continue;
    int64_t& size = sizes_[broadcasts ? letter - 'a' + 'A' : letter];
    if (size < 0) size = shape[axis];
    if (size != shape[axis]) {
      return refusal("expected ", broadcasts ? "1 or " : "", size, " on axis ", axis);
    }
  }
  return {};
}

const AnyBuffer* Buffers::find(std::string_view name) const {
  for (const Named& named : buffers_) {
    if (named.name == name) return &named.buffer;
  }
  return nullptr;
}

std::map<std::string_view, std::string_view> Buffers::axes() {
  std::map<std::string_view, std::string_view> axes;
  for (const Row& row : kTable) axes[row.name] = row.axes;
  return axes;
}

void Buffers::point(Score& score) const {
  for (const Row& row : kTable) {
    if (row.member) score.*row.member = data(row.name);
  }
}

Status Buffers::read_captures(Mods& mods) const {
  int unread = 0;
  for (const Named& named : buffers_) unread += named.name.starts_with(kCapture);
  for (int& count = mods.capture_count; unread > 0; ++count, --unread) {
    if (count == Mods::kMaxCaptures)
      return invalid_argument("a call takes at most ", count, " captures");
    std::string name = std::string(kCapture) + std::to_string(count);
    const AnyBuffer* array = find(name);
    if (!array)
      return invalid_argument(name, " is missing, but other captures or gradients follow");
    const AnyBuffer::Dimensions shape = array->dimensions();
    if (shape.size() != 1 || shape[0] < 1 || shape[0] > INT32_MAX) {
      return invalid_argument(name, " has shape [", joined(shape, ","),
                              "], expected one axis of 1 to ", INT32_MAX);
    }
    // In the order of ScalarType, and then those that are bytes.
    const std::vector<DataType> types = {DataType::S32, DataType::S64, DataType::F32,
                                         DataType::F64, DataType::U8,  DataType::PRED};
    const int64_t type =
        std::find(types.begin(), types.end(), array->element_type()) - types.begin();
    if (type == std::ssize(types))
      return invalid_argument(name, " has a type other than ", joined(types, ", "));
    const bool has_bytes = type > static_cast<int64_t>(ScalarType::kFloat64);
    Capture& capture = mods.captures[count] = {
        array->untyped_data(), static_cast<int>(shape[0]),
        has_bytes ? ScalarType::kInt32 : static_cast<ScalarType>(type), has_bytes};

    const AnyBuffer* gradient = find(name += kGradient);
    if (!gradient) continue;
    JAXFLASH_TRY(check_type({name, "", Type::kReal}, *gradient));
    if (!(gradient->dimensions() == shape))
      return invalid_argument(name, " differs in shape from its array");
    capture.gradient = gradient->untyped_data();
    --unread;
  }
  return {};
}

Shape Buffers::shape() const {
  const auto size = [&](char letter) { return static_cast<int>(sizes_[letter]); };
  const int64_t keys =
      pass_ != Pass::kPaged ? sizes_['S'] : sizes_[has("key_starts") ? 'P' : 'M'] * sizes_['R'];
  return {size('B'), size('T'), static_cast<int>(smaller<int64_t>(keys, kMaxAxis)),
          size('N'), size('K'), size('H'),
          size('V')};
}

DType Buffers::dtype(std::string_view name) const {
  switch (find(name)->element_type()) {
    case DataType::BF16:
      return DType::kBFloat16;
    case DataType::F16:
      return DType::kFloat16;
    case DataType::F64:
      return DType::kFloat64;
    case DataType::F8E4M3FN:
      return DType::kFloat8;
    default:
      return DType::kFloat32;
  }
}

int Buffers::extent(std::string_view name, int axis) const {
  return static_cast<int>(find(name)->dimensions()[axis]);
}

size_t Buffers::bytes(std::string_view name) const {
  const AnyBuffer* buffer = find(name);
  return buffer ? buffer->size_bytes() : 0;
}

TokenArray Buffers::tokens(std::string_view name) const {
  const AnyBuffer* buffer = find(name);
  if (!buffer) return {};
  const auto size = [&](int axis) { return static_cast<int>(buffer->dimensions()[axis]); };
  return {buffer->untyped_data(), size(1), size(2), size(3)};
}

BiasView Buffers::pairs(std::string_view name) const {
  const AnyBuffer* buffer = find(name);
  if (!buffer) return {};
  const auto size = [&](int axis) { return static_cast<int>(buffer->dimensions()[axis]); };
  return {buffer->untyped_data(), size(0), size(1), size(2), size(3)};
}

}  // namespace jaxflash::ffi
