#include "cpu/kernels.h"

#include "cpu/kernel/backward.h"
#include "cpu/kernel/forward.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {
namespace {

void forward(const ForwardCall& call, const SegmentIndex& segments, const Part& part,
             Scratch& scratch) {
  if (call.attention.dtype == DType::kFloat64) {
    Forward<double>(call, scratch).run(segments, part);
  } else {
    Forward<float>(call, scratch).run(segments, part);
  }
}

void backward(const BackwardCall& call, const SegmentIndex& segments, const Part& part,
              Gradients wanted, Scratch& scratch) {
  if (call.attention.dtype == DType::kFloat64) {
    Backward<double>(call, part, wanted, scratch).run(segments);
  } else {
    Backward<float>(call, part, wanted, scratch).run(segments);
  }
}

}  // namespace

const Kernels kKernels = {forward, backward};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
