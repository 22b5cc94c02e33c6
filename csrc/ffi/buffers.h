// The table of the buffers in docs/native-interface.md, and the checking of a call against it.
#pragma once

#include <array>
#include <map>
#include <string_view>
#include <vector>

#include "core/program.h"
#include "core/score.h"
#include "core/tensor.h"
#include "host/status.h"
#include "xla/ffi/api/ffi.h"

namespace jaxflash::ffi {

enum class Pass { kForward, kBackward, kPaged, kTangent };
enum class Platform { kCpu, kCuda };

// A call's operands and results, by name.
class Buffers {
 public:
  // The table's rows, which a test holds against Python's.
  static std::map<std::string_view, std::string_view> axes();

  // Succeeds only if every name is known, none that is needed is missing, and all shapes and types
  // agree. `operand_names` and `result_names` are joined by commas, and must outlive this object.
  Status read(Pass pass, Platform platform, std::string_view operand_names,
              xla::ffi::RemainingArgs operands, std::string_view result_names,
              xla::ffi::RemainingRets results);

  void point(Score& score) const;  // at those of its arrays that the table gives a member
  // The operands `capture_0`, `capture_1` and so on, and their gradients. They have no rows.
  Status read_captures(Mods& mods) const;
  Shape shape() const;
  DType dtype(std::string_view name) const;           // of a float buffer that is present
  int extent(std::string_view name, int axis) const;  // of a buffer that is present

  bool has(std::string_view name) const { return find(name) != nullptr; }
  // These give a null pointer, or no bytes, for a buffer that is absent.
  size_t bytes(std::string_view name) const;
  TokenArray tokens(std::string_view name) const;
  BiasView pairs(std::string_view name) const;
  template <class Element = void>
  Element* data(std::string_view name) const {
    const xla::ffi::AnyBuffer* buffer = find(name);
    return buffer ? static_cast<Element*>(buffer->untyped_data()) : nullptr;
  }

 private:
  struct Named {
    std::string_view name;
    xla::ffi::AnyBuffer buffer;
  };
  struct Row;
  static const Row kTable[];

  const xla::ffi::AnyBuffer* find(std::string_view name) const;
  template <class List>
  Status add(std::string_view names, const List& list);
  std::vector<xla::ffi::DataType> allowed_types(const Row& row) const;
  Status check_type(const Row& row, const xla::ffi::AnyBuffer& buffer) const;
  Status check_shape(const Row& row, const xla::ffi::AnyBuffer& buffer);

  Pass pass_;
  Platform platform_;
  std::vector<Named> buffers_;
  std::array<int64_t, 128> sizes_;  // of each axis, by its letter; -1 until a buffer has it
};

}  // namespace jaxflash::ffi
