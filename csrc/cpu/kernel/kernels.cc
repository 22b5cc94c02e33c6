#include "cpu/kernels.h"

#include "cpu/kernel/backward.h"
#include "cpu/kernel/forward.h"
#include "cpu/kernel/loops.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {
namespace {

template <class Real>
void forward_in(const ForwardCall& call, const Prepared& prepared, const ForwardTask& task,
                Scratch& scratch) {
  if (task.part.rows() <= NarrowProducts<Real>::kMaxQueries) {
    Forward<Real, NarrowProducts<Real>>(call, prepared.functions, task, scratch)
        .run(prepared.segments);
  } else {
    Forward<Real, WideProducts<Real>>(call, prepared.functions, task, scratch)
        .run(prepared.segments);
  }
}

void forward(const ForwardCall& call, const Prepared& prepared, const ForwardTask& task,
             Scratch& scratch) {
  if (call.attention.dtype == DType::kFloat64) {
    forward_in<double>(call, prepared, task, scratch);
  } else {
    forward_in<float>(call, prepared, task, scratch);
  }
}

void merge(const ForwardCall& call, const ForwardTask& task, int pieces) {
  if (call.attention.dtype == DType::kFloat64) {
    merge_pieces<double>(call, task, pieces);
  } else {
    merge_pieces<float>(call, task, pieces);
  }
}

void backward(const BackwardCall& call, const Prepared& prepared, const Part& part,
              Gradients wanted, Scratch& scratch) {
  if (call.attention.dtype == DType::kFloat64) {
    Backward<double>(call, prepared.functions, part, wanted, scratch).run(prepared.segments);
  } else {
    Backward<float>(call, prepared.functions, part, wanted, scratch).run(prepared.segments);
  }
}

}  // namespace

const Kernels kKernels = {forward, merge, backward, {kRowSize, find_loop}};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
