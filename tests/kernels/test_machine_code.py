"""What can be known about the compiled CUDA kernels without running them."""

import pytest

from jaxflash._native import gpus, loader
from tests.support import machine_code

SPILL_BUDGET = 64  # bytes for each thread

START = ["HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR4].tnspB, R24, gsb0"]
WAIT = ["WARPGROUP.DEPBAR.LE gsb0, 0x0"]
OTHER = ["HGMMA.64x16x16.F32.BF16 R48, gdesc[UR8], RZ, !UPT, gsb0"]
NARROW = ["QGMMA.64x16x32.F32.E4M3.E4M3 R24, R40, gdesc[UR4], R24, gsb0"]
WAIT_FOR_OLDER = ["WARPGROUP.DEPBAR.LE gsb0, 0x1"]

# Disassembly is slow. Under `--dist loadgroup`, the tests that share it run in one worker.
reads_hopper = pytest.mark.xdist_group("sm_90")


@pytest.fixture(scope="module")
def binary():
    if loader._cuda() is None:
        pytest.skip("needs a CUDA build")
    if machine_code.tool_path() is None:
        pytest.skip("needs cuobjdump and nvdisasm")
    return loader._cuda().__file__


@pytest.fixture(scope="module")
def on_hopper(binary):
    if 90 not in loader.cuda_architectures():
        pytest.skip("needs a build for Hopper")
    return dict(machine_code.kernels(binary, 90))


def listing(lines):
    return "\n".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate([*lines, "EXIT"]))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([*START, "MOV R43, RZ", *WAIT], [1]),
        ([*START, "LDG.E.128 R37, desc[UR4][R2.64]", *WAIT], [1]),
        ([*START, "SHFL.IDX PT, R41, R2, RZ, 0x1f", *WAIT], [1]),
        ([*START, "FADD R0, R31, R1", *WAIT], [1]),
        ([*START, "MOV R44, R43", "FADD R0, R32, R1", "STS [R2], R40", *WAIT, "MOV R43, R24"], []),
        ([*START, *OTHER, *WAIT_FOR_OLDER, "MOV R40, R24", "MOV R0, R48", *WAIT], [4]),
        ([*START, "@P0 BRA 0x30", *WAIT, "MOV R40, RZ"], [3]),
        ([*START, "BRA 0x30", "MOV R40, RZ", *WAIT], []),
        ([*START, "CALL.REL.NOINC 0x40", *WAIT, "EXIT", "MOV R40, RZ", "RET.REL R2 0x0"], [4]),
        (["MOV R40, RZ", *WAIT, *START, "@P0 BRA 0x0", *WAIT], [0]),
        (
            [*NARROW, "MOV R43, RZ", "FADD R0, R31, R1", "MOV R44, R32", *WAIT, "MOV R24, RZ"],
            [1, 2],
        ),
    ],
)
def test_hazards_are_found_on_every_path(lines, expected):
    found = machine_code.hazards(machine_code.parse(listing(lines)))
    assert [instruction.address // 16 for instruction in found] == expected


@pytest.mark.parametrize("product", [START, NARROW], ids=["16_bits", "8_bits"])
def test_serialised_products_are_found(product):
    joined = [product[0].removesuffix(", gsb0"), *product, *WAIT]
    assert machine_code.is_serialised(machine_code.parse(listing([*product, *WAIT] * 2)))
    assert not machine_code.is_serialised(machine_code.parse(listing(joined)))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["LDCU.64 UR4, c[0x0][0x358]", "LDGSTS.E.128 [R0+UR7], desc[UR4][R2.64]"], set()),
        (["UMOV UR8, 0x0", "R2UR UR9, R3", "LDG.E R0, desc[UR8][R2.64]"], set()),
        (["UMOV UR8, 0x0", "LDG.E R0, desc[UR8][R2.64]"], {8}),
        (["LDCU.64 UR4, c[0x0][0x358]", "LDGSTS.E.128 [R0+UR0], desc[UR1][R2.64]"], {1}),
    ],
)
def test_unwritten_descriptors_are_found(lines, expected):
    assert machine_code.unwritten_descriptors(machine_code.parse(listing(lines))) == expected


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(x, marks=reads_hopper if x == 90 else ()) for x in loader.cuda_architectures()],
)
def test_descriptors_are_written(binary, architecture, request):
    """ptxas 12.8 to 13.2 forgets that of a `cp.async` with a cache hint, from sm_100 on."""
    if architecture == 90:
        kernels = request.getfixturevalue("on_hopper").items()
    else:
        kernels = machine_code.kernels(binary, architecture)
    found = {name: machine_code.unwritten_descriptors(code) for name, code in kernels}
    assert found
    assert any("splitkv" in name for name in found) or architecture == 86  # which may use 8.0's
    assert {name: left for name, left in found.items() if left} == {}


@pytest.mark.gpu
@pytest.mark.hardware
def test_every_kernel_can_be_loaded_ahead(binary, device):
    """As a process with several GPUs does before its first program starts."""
    architecture = gpus.architecture_of(device)
    compiled = [name for target, name in machine_code.stack_sizes(binary) if target == architecture]
    if not compiled:
        pytest.skip("this GPU runs another architecture's code")
    assert loader._cuda().load_kernels() == len(compiled)


def test_kernels_spill_little(binary):
    sizes = machine_code.stack_sizes(binary)
    assert {architecture for architecture, _ in sizes} == set(loader.cuda_architectures())
    assert {kernel: size for kernel, size in sizes.items() if size > SPILL_BUDGET} == {}


@reads_hopper
def test_kernels_wait_for_the_one_before(on_hopper):
    assert any("combine" in name for name in on_hopper)
    for name, code in on_hopper.items():
        assert machine_code.awaits_previous_kernel(code, may_read="combine" in name), name
        assert machine_code.triggers_only_on_request(code), name


@reads_hopper
def test_hopper_products_overlap_and_keep_their_registers(on_hopper):
    kernels = {name: code for name, code in on_hopper.items() if machine_code.has_products(code)}
    assert any("forward" in name for name in kernels)
    assert any("backward" in name for name in kernels)
    assert any("float32" in name for name in kernels)
    assert any(i.opcode.startswith("QGMMA") for code in kernels.values() for i in code)
    assert [name for name, code in kernels.items() if machine_code.is_serialised(code)] == []
    hazards = {name: machine_code.hazards(code) for name, code in kernels.items()}
    assert {name: found[0] for name, found in hazards.items() if found} == {}
