#include "cuda/launch/generated_source.h"

#include <cxxabi.h>

#include <cstdlib>
#include <locale>
#include <memory>
#include <sstream>
#include <vector>

#include "core/score_rule.h"
#include "cuda/launch/program_traits.h"
#include "cuda/launch/simplified_program.h"

namespace jaxflash::cuda {
namespace {

constexpr const char* kTypes[] = {"int32_t", "int64_t", "float", "double"};

Program program_of(const Specialization& call, Option option) {
  if (!(call.options & option)) return {};
  return option == kMaskMod ? call.mods->mask : call.mods->score;
}

// A program as a function of a machine: see cuda/kernels/common/mods.cuh.
struct PrintedProgram {
  std::ostringstream text;
  int cost;
  int uniform_cost = 0;
  int sums = 0;
  ScoreUse use;

  PrintedProgram(const Specialization& call, Option option) {
    std::vector<Instruction> instructions = simplified(program_of(call, option), call.positions);
    const Program program{instructions.data(), static_cast<int>(instructions.size())};
    const std::vector<bool> none(program.size);
    const std::vector<bool> by_pair = option == kScoreMod ? find_by_pair(program) : none;
    cost = cost_of(program, none);
    if (by_pair != none) uniform_cost = cost_of(program, by_pair);
    use = find_score_use(program);
    if (use == ScoreUse::kAddsTerm && mark_added_product(instructions))
      use = ScoreUse::kAddsProduct;
    text.imbue(std::locale::classic());
    text << "template <class Machine>\nJAXFLASH_DEVICE void run_"
         << (option == kScoreMod ? "score" : "mask") << "_program(Machine& machine) {\n";
    const std::vector<int> head_loads = find_head_loads(program);
    for (int index = 0; index < program.size; ++index) {
      print(index, program[index], by_pair[index], option == kScoreMod ? head_loads[index] : 0,
            *call.mods);
    }
    text << "}\n";
  }

  void print(int index, const Instruction& instruction, bool by_pair, int head_load,
             const Mods& mods) {
    int64_t immediate = instruction.arity() < 3 ? instruction.immediate() : 0;
    const char* type = kTypes[static_cast<int>(instruction.type)];
    if (instruction.opcode == Opcode::kLoad && mods.captures[immediate].has_bytes) type = "uint8_t";
    immediate += Mods::kMaxCaptures * head_load;
    if (instruction.opcode == Opcode::kAccumulate) {
      if (!mods.captures[immediate].gradient) return;
      immediate += Mods::kMaxCaptures * sums++;
    }
    text << "  const auto v" << index << " = machine.template run<Opcode("
         << static_cast<int>(instruction.opcode) << "), " << type << ", int64_t("
         << static_cast<uint64_t>(immediate) << (by_pair ? "ul), true>(" : "ul)>(");
    for (int place = 0; place < instruction.arity(); ++place) {
      text << (place ? ", v" : "v") << instruction.operand(place);
    }
    text << ");\n";
  }
};

}  // namespace

std::string Specialization::key() const {
  std::string key = std::to_string(options) + ' ' + std::to_string(static_cast<int>(positions)) +
                    (is_invariant ? 'i' : '-') + (finds_maxima ? 'm' : '-');
  for (const Program& program : {program_of(*this, kMaskMod), program_of(*this, kScoreMod)}) {
    key += ' ' + std::to_string(program.size) + ' ';
    key.append(reinterpret_cast<const char*>(program.instructions),
               program.size * sizeof(Instruction));
  }
  for (int index = 0; index < mods->capture_count; ++index) {
    key += mods->captures[index].has_bytes ? 'b' : 'w';
    key += mods->captures[index].gradient ? 'g' : '-';
  }
  return key;
}

std::string KernelSource::expression() const {
  return "jaxflash::cuda::" + std::string(name) + "<" + arguments() + ">";
}

std::string spelling_of(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : type.name();
}

std::string generate_source(const KernelSource& kernel, const Specialization& call) {
  const PrintedProgram mask(call, kMaskMod);
  const PrintedProgram score(call, kScoreMod);
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << "#define JAXFLASH_CALL_OPTIONS " << call.options << "u\n"
       << "#define JAXFLASH_IS_INVARIANT " << call.is_invariant << "\n"
       << "#define JAXFLASH_FINDS_MAXIMA " << call.finds_maxima << "\n"
       << "#define JAXFLASH_MASK_COST " << mask.cost << "\n"
       << "#define JAXFLASH_SCORE_COST " << score.cost << "\n"
       << "#define JAXFLASH_UNIFORM_COST " << score.uniform_cost << "\n"
       << "#define JAXFLASH_POSITIONS " << static_cast<int>(call.positions) << "\n"
       << "#define JAXFLASH_SCORE_USE " << static_cast<int>(score.use) << "\n"
       << "#define JAXFLASH_SUMS " << score.sums << "\n"
       << "#include \"cuda/kernels/common/nvrtc_prelude.cuh\"\n"
       << "#include \"" << kernel.header << "\"\n"
       << "namespace jaxflash::cuda {\n"
       << mask.text.str() << score.text.str()
       << "template <class Parameters>\nParameters parameters_of(void (*)(Parameters, "
          "Dependency));\n"
       << "static_assert(sizeof(parameters_of(" << kernel.expression()
       << ")) == " << kernel.parameter_bytes << ");\n"
       << "static_assert(sizeof(" << spelling_of(*kernel.shared) << ") == " << kernel.shared_bytes
       << ");\n"
       << "}\n";
  return text.str();
}

}  // namespace jaxflash::cuda
