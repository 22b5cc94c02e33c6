"""The XLA handlers check a program, so that a bad one is an error and never a stray access."""

import numpy as np
import pytest

from jaxflash._mods.program import Op, Type
from tests.integration.test_native import INT32, SIZES, assert_refused, call
from tests.support.cases import BF16, F32

I32, REAL = Type.INT32, Type.FLOAT32
CAUSAL = [(Op.QUERY, I32), (Op.KEY, I32), (Op.LESS_EQUAL, I32, 1, 0), (Op.RESULT, I32, 2)]
# Adds the element of capture_0 at the key's index.
BIASED = [(Op.SCORE, REAL), (Op.KEY, I32), (Op.LOAD, REAL, 1), (Op.ADD, REAL, 0, 2)]
BIASED += [(Op.RESULT, REAL, 3)]
GRADIENTS = [(Op.COTANGENT, REAL), (Op.ACCUMULATE, REAL, 1, 5), (Op.SCORE_GRADIENT, REAL, 5)]
TABLE = dict(capture_0=("3", F32))


def words(rows):
    return np.array([[*row, 0, 0, 0][:5] for row in rows], np.int64).ravel()


def mask(*rows, **operands):
    return dict(attributes=dict(mask_program=words(rows)), operands=operands)


def score(*rows, **operands):
    return dict(attributes=dict(score_program=words(rows)), operands=TABLE | operands)


FORWARD = {
    "mask_program has 7 words": dict(attributes=dict(mask_program=np.zeros(7, np.int64))),
    "mask_program has 20485 words": mask(*[(Op.KEY, I32)] * 4097),
    "mask_program is missing or of the wrong type": dict(attributes=dict(mask_program="causal")),
    "instruction 0 of mask_program has an unknown opcode": mask((len(Op), I32)),
    "has an unknown type": mask((Op.CONSTANT, len(Type))),
    "instruction 1 of mask_program has an operand that": mask(CAUSAL[0], (Op.ABS, I32, 1)),
    "an operand that does not come before it": mask(CAUSAL[0], (Op.ABS, I32, -1)),
    "has an operand with no value": mask(*CAUSAL, (Op.ABS, I32, 3)),
    "has an unused word that is not zero": mask((Op.KEY, I32, 0, 1)),
    "has a constant of more than 32 bits": mask((Op.CONSTANT, I32, 0, 0, 2**31)),
    "names an array that the call lacks": score(BIASED[1], (Op.LOAD, REAL, 0, 0, 1)),
    "instruction 2 of score_program has the wrong types": score(*BIASED, capture_0=("3", INT32)),
    "instruction 1 of mask_program has the wrong types": mask(CAUSAL[0], (Op.EXP, I32, 0)),
    "instruction 0 of mask_program is out of place": mask(BIASED[0]),
    "instruction 5 of score_program is out of place": score(*BIASED, *GRADIENTS),
    "a result is missing": mask(*CAUSAL[:-1]),
    "capture_0 needs a mask_program or a score_program": dict(operands=TABLE),
    "capture_1 is missing": score(*BIASED, capture_2=("3", F32)),
    "capture_0 has shape [0]": score(*BIASED, capture_0=("0", F32)),
    "capture_0 has shape [3,3]": score(*BIASED, capture_0=("33", F32)),
    "capture_0 has a type other than": score(*BIASED, capture_0=("3", BF16)),
    "at most 64 captures": mask(*CAUSAL, **{f"capture_{n}": ("1", F32) for n in range(65)}),
    "takes no result named 'capture_0_gradient'": score(*BIASED)
    | dict(results=dict(capture_0_gradient=("3", F32))),
}
BACKWARD = {
    "is the last, but a result is missing": score(*BIASED),
    "capture_0_gradient differs in shape": score(*BIASED, *GRADIENTS)
    | dict(results=dict(capture_0_gradient=("4", F32))),
    "capture_0_gradient has type BF16": score(*BIASED, *GRADIENTS)
    | dict(results=dict(capture_0_gradient=("3", BF16))),
    "capture_1 is missing": score(*BIASED, *GRADIENTS)
    | dict(results=dict(capture_1_gradient=("3", F32))),
}
REFUSALS = dict(forward=FORWARD, backward=BACKWARD, paged={"is missing": mask(*CAUSAL[:-1])})


@pytest.mark.parametrize(("kind", "message"), [(k, m) for k in REFUSALS for m in REFUSALS[k]])
def test_refusals(kind, message):
    assert_refused(message, "cpu", kind, **REFUSALS[kind][message])


def test_valid_programs():
    lse = call("cpu", "forward", **mask(*CAUSAL))["lse"]
    np.testing.assert_allclose(lse[0, 0], SIZES["H"] + np.log(np.arange(SIZES["T"]) + 1), 1e-6)
    lse = call("cpu", "forward", **score(*BIASED))["lse"]
    np.testing.assert_allclose(lse, SIZES["H"] + 1 + np.log(SIZES["S"]), 1e-6)


@pytest.mark.gpu
def test_cuda_needs_room_for_programs():
    changes = mask(*CAUSAL) | dict(results=dict(workspace=([2048], np.uint8)))
    assert_refused("the workspace has 2048 bytes", "cuda", "forward", **changes)
