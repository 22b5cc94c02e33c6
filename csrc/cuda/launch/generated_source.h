// The source of a kernel for one call's functions. It holds numbers and our own names alone.
#pragma once

#include <string>
#include <type_traits>
#include <typeinfo>

#include "core/program.h"
#include "cuda/kernels/common/shortcuts.h"

namespace jaxflash::cuda {

// What a kernel's code takes from a call.
struct Specialization {
  const Mods* mods = nullptr;  // null if kernels that were compiled ahead of time serve it
  Positions positions = Positions::kAny;
  unsigned options = 0;  // see core/score_rule.h. A function that is not among them is left out.
  bool is_invariant = false;  // see cuda/kernels/common/modes.h
  bool finds_maxima = false;

  // Equal only if the sources are, and quicker to make.
  std::string key() const;
};

// An instance of a kernel template, as NVRTC is asked for it.
struct KernelSource {
  const char* header = nullptr;  // null for a kernel that never runs users' functions
  const char* name = nullptr;
  std::string (*arguments)() = nullptr;
  // Both compilers must lay these out alike.
  const std::type_info* shared = nullptr;
  size_t shared_bytes = 0;
  size_t parameter_bytes = 0;

  std::string expression() const;
};

std::string generate_source(const KernelSource& kernel, const Specialization& specialization);

// A type's name in C++.
std::string spelling_of(const std::type_info& type);

template <class Type>
std::string spell(std::type_identity<Type>) {
  return spelling_of(typeid(Type));
}

template <class Type, Type kValue>
std::string spell(std::type_identity<std::integral_constant<Type, kValue>>) {
  return spelling_of(typeid(Type)) + "(" + std::to_string(static_cast<int>(kValue)) + ")";
}

// Values among the template's `Arguments` come as `std::integral_constant`.
template <class Shared, class... Arguments>
KernelSource source_of(const char* header, const char* name) {
  const auto arguments = [] {
    std::string list;
    ((list += (list.empty() ? "" : ", ") + spell(std::type_identity<Arguments>{})), ...);
    return list;
  };
  return {header, name, arguments, &typeid(Shared), sizeof(Shared)};
}

}  // namespace jaxflash::cuda
