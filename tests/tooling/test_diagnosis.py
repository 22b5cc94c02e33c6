"""`python -m jaxflash`, on this machine and on made-up ones."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxflash
from jaxflash import __main__ as program
from jaxflash._diagnosis import self_check
from jaxflash._native import cuda_driver, loader, nvrtc
from jaxflash._primitives import backends

PACKAGE = Path(jaxflash.__file__).parent
H100, A100, T4 = (cuda_driver.Gpu(*gpu) for gpu in [("H100", 90), ("A100", 80), ("T4", 75)])


def run_python(*arguments, folder=PACKAGE.parent, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONSAFEPATH": ""} | variables,
        capture_output=True,
        text=True,
    )


def problems_in(output):
    return output.split("\nProblem: ")[1:]


def only_problem(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stdout.startswith("Versions")
    (problem,) = problems_in(result.stdout)
    return problem


@pytest.fixture
def diagnose(monkeypatch, capsys):
    """Runs the program on a made-up machine with one real CPU. The GPUs pass any self-check."""
    cpu, check, find = jax.devices("cpu")[0], self_check.run, nvrtc.find

    def run(
        *gpus,
        cuda=(13, 0),
        built=(90,),
        toolkit="13.0.88",
        seen=True,
        error=0,
        platforms="",
        has_nvrtc=True,
    ):
        devices = [
            SimpleNamespace(
                platform="gpu",
                id=index,
                device_kind=gpu.name,
                compute_capability=str(gpu.architecture / 10),
            )
            for index, gpu in enumerate(gpus if seen else ())
        ]

        def local_devices(backend=None):
            if backend == "cuda" and not devices:
                raise RuntimeError("Unknown backend cuda")
            return list(devices) if devices and backend != "cpu" else [cpu]

        driver = cuda and cuda_driver.Driver(cuda, gpus, error)
        monkeypatch.setattr(cuda_driver, "find", lambda: driver)
        monkeypatch.setattr(jax, "local_devices", local_devices)
        monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
        monkeypatch.setattr(loader, "cuda_architectures", lambda: built)
        monkeypatch.setattr(loader, "built_with", lambda: ("0.10.2", toolkit if built else None))
        monkeypatch.setattr(nvrtc, "find", lambda _: find(13 if has_nvrtc else 0))
        monkeypatch.setattr(
            self_check, "run", lambda t, on, **_: check(t, on) if on is cpu else 0.0
        )
        status = program._main([])
        output = capsys.readouterr().out
        assert status == (1 if problems_in(output) else 0)
        return output

    monkeypatch.setattr(loader, "installed_cuda_extra", lambda: None)
    return run


def test_this_machine_is_described_and_passes():
    result = run_python("-m", "jaxflash")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(rf"jax +{re.escape(jax.__version__)}\n", result.stdout)
    built_on = re.escape(loader._cpu().jaxlib_version)
    assert re.search(rf"Built with\n +jaxlib +{built_on}\n", result.stdout)
    for dtype in ("bfloat16", "float32"):
        assert re.search(rf"{dtype} +cpu \(\w+\): self-check passed", result.stdout)
    assert result.stdout.endswith("No problems found.\n")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", self_check.TOLERANCES)
def test_the_self_check_passes_on_a_gpu(dtype, device):
    assert 0 < self_check.run(dtype, device) <= self_check.TOLERANCES[dtype]


@pytest.mark.gpu
def test_the_self_check_of_functions_passes_on_a_gpu(device):
    assert 0 < self_check.run("bfloat16", device, True) <= self_check.TOLERANCES["bfloat16"]


def test_an_unknown_argument_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        program._main(["--fast"])
    assert "unrecognized arguments: --fast" in capsys.readouterr().err


def test_every_device_gets_a_line_for_each_dtype(diagnose):
    output = diagnose(H100, H100, built=(80, 90))
    assert problems_in(output) == []
    assert re.findall(r"Device (\S+),", output) == ["gpu:0", "gpu:1", "cpu:0"]
    assert len(re.findall(r"bfloat16 +sm90 \(H100\): self-check passed", output)) == 2
    assert len(re.findall(r"functions +NVRTC 1\d.*: self-check passed", output)) == 2
    assert output.count("self-check passed") == 8
    for fact in ("driver +for CUDA 13.0", "CUDA +13.0.88", "architectures +sm_80 sm_90"):
        assert re.search(fact, output)


@pytest.mark.parametrize("cuda", [None, (12, 4)])
def test_a_cuda_build_is_fine_where_there_is_no_gpu(diagnose, cuda):
    assert problems_in(diagnose(cuda=cuda)) == []


def test_a_driver_runs_all_of_its_major_version_and_earlier_ones(diagnose):
    assert problems_in(diagnose(H100, cuda=(12, 2), toolkit="12.8.93")) == []
    assert problems_in(diagnose(H100, cuda=(13, 0), toolkit="12.8.93")) == []


@pytest.mark.parametrize(
    ("cuda", "toolkit", "remedy"),
    [
        ((12, 8), "13.0.88", r"580 or later, or build .*CUDACXX.* 12\.8"),
        ((11, 8), "12.8.93", r"525 or later\.$"),
    ],
)
def test_a_driver_too_old(diagnose, cuda, toolkit, remedy):
    output = diagnose(H100, cuda=cuda, toolkit=toolkit)
    (problem,) = problems_in(output)
    assert "too old" in problem and re.search(remedy, problem)
    assert output.count("unusable") == output.count("self-check passed") == 2


def test_a_gpu_with_no_nvrtc(diagnose):
    (problem,) = problems_in(diagnose(H100, has_nvrtc=False))
    assert "need NVRTC on a GPU" in problem and "pip install" in problem


def test_a_driver_that_does_not_start(diagnose):
    (problem,) = problems_in(diagnose(error=803))
    assert "error 803" in problem and "nvidia-smi" in problem


def test_a_gpu_older_than_ampere(diagnose):
    output = diagnose(T4, H100)
    problem = problems_in(output)[-1]
    assert "T4" in problem and "8.0 or later" in problem and 'implementation="xla"' in problem
    assert output.count("self-check passed") == 4


@pytest.mark.parametrize(("built", "setting"), [((90,), "90,80"), ((), "80")])
def test_a_missing_architecture(diagnose, built, setting):
    problems = problems_in(diagnose(A100, built=built))
    assert any(re.search(f"JAXFLASH_CUDA_ARCHS={setting} .*pip install", p) for p in problems)


@pytest.mark.parametrize(
    ("architecture", "built", "remedy"),
    [(107, 90, "ARCHS=90,100 "), (87, 80, "ARCHS=80,87 "), (101, 100, 'no build .*"xla"')],
)
def test_the_advice_for_a_rarer_gpu(diagnose, architecture, built, remedy):
    problems = problems_in(diagnose(cuda_driver.Gpu("GPU", architecture), built=(built,)))
    assert problems and all(re.search(remedy, problem) for problem in problems)


def test_code_for_10_0_serves_10_7(diagnose):
    assert problems_in(diagnose(cuda_driver.Gpu("Rubin", 107), built=(100,))) == []


@pytest.mark.parametrize(("cuda", "extra"), [((12, 8), "cuda12"), ((13, 1), "cuda13")])
def test_a_gpu_that_jax_does_not_see(diagnose, cuda, extra):
    output = diagnose(H100, cuda=cuda, toolkit="12.8.93", seen=False)
    (problem,) = problems_in(output)
    assert re.search("sm_90 +H100", output)
    assert f"pip install 'jax[{extra}]'" in problem and "uninstall" not in problem


def test_a_jax_plugin_too_new_for_the_driver(diagnose, monkeypatch):
    monkeypatch.setattr(loader, "installed_cuda_extra", lambda: "cuda13")
    (problem,) = problems_in(diagnose(H100, cuda=(12, 8), toolkit="12.8.93", seen=False))
    assert re.search(r"uninstall jax-cuda13-plugin .* install 'jax\[cuda12\]'", problem)


def test_a_gpu_that_neither_jax_nor_the_build_serves(diagnose):
    about_jax, about_build = problems_in(diagnose(H100, built=(), seen=False))
    assert "jax[cuda13]" in about_jax and "JAXFLASH_CUDA_ARCHS=native" in about_build


def test_a_gpu_left_out_on_purpose_is_no_problem(diagnose):
    output = diagnose(H100, seen=False, platforms="cpu")
    assert problems_in(output) == [] and "JAX_PLATFORMS=cpu" in output


@pytest.mark.parametrize("factor", [1.1, jnp.nan])
def test_a_wrong_gradient_fails_the_self_check(diagnose, monkeypatch, factor):
    both_passes = self_check._both_passes

    def spoilt(implementation, *arrays):
        *others, last = both_passes(implementation, *arrays)
        return *others, last if implementation == "xla" else last * factor

    monkeypatch.setattr(self_check, "_both_passes", spoilt)
    output = diagnose()
    assert output.count("self-check FAILED") == 2
    assert ["value gradient differs" in problem for problem in problems_in(output)] == [True] * 2


def test_the_self_check_runs_the_native_kernels(device, monkeypatch):
    chosen, choose = set(), backends.choose_kernel

    def record(kind, platform, arrays, options):
        chosen.add((kind, options.implementation))
        return choose(kind, platform, arrays, options)

    monkeypatch.setattr(backends, "choose_kernel", record)
    jax.clear_caches()
    assert 0 < self_check.run("float32", device) < 1e-5
    assert chosen == {(kind, name) for kind in ("forward", "backward") for name in (None, "xla")}


def test_a_jaxlib_older_than_the_build(diagnose, monkeypatch):
    monkeypatch.setattr(loader._cpu(), "jaxlib_version", "99.0.0")
    monkeypatch.setattr(loader, "register", loader.register.__wrapped__)
    monkeypatch.setattr(loader, "installed_cuda_extra", lambda: "cuda12")
    (problem,) = problems_in(diagnose())
    assert "needs jaxlib 99.0.0" in problem and "--upgrade 'jax[cuda12]>=99.0.0'" in problem


@pytest.fixture
def old_jax(tmp_path):
    """A search path on which JAX is old, and has none of what the package uses."""
    for name in ("jax.py", "jaxlib/__init__.py", "jaxlib/version.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('__version__ = "0.4.30"')
    return str(tmp_path)


@pytest.mark.parametrize("arguments", [("-m", "jaxflash"), ("-Bmjaxflash",)])
def test_a_jax_too_old_to_import_the_package(old_jax, arguments):
    problem = only_problem(run_python(*arguments, PYTHONPATH=old_jax))
    assert re.search(r"needs jax 0\.10\.2 or later, but 0\.4\.30 .*pip install --upgrade", problem)


@pytest.mark.parametrize("arguments", [("-c", "import jaxflash"), ("-m", "user.main", "jaxflash")])
def test_any_other_program_still_fails_to_import(old_jax, arguments):
    Path(old_jax, "user").mkdir()
    Path(old_jax, "user", "__init__.py").write_text("import jaxflash")
    result = run_python(*arguments, PYTHONPATH=old_jax)
    assert "ImportError: this build of jaxflash needs jax 0.10.2" in result.stderr


def test_a_jax_that_does_not_import(old_jax):
    Path(old_jax, "jax.py").write_text('raise RuntimeError("jaxlib is version 0.1")')
    problem = only_problem(run_python("-m", "jaxflash", PYTHONPATH=old_jax))
    assert "jaxlib is version 0.1" in problem and "pip install --upgrade" in problem


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [("JAXFLASH_CPU_INSTRUCTION_SET", "Unset it"), ("JAX_PLATFORMS", "JAX_PLATFORMS=cpu")],
)
def test_a_bad_setting(variable, remedy):
    problem = only_problem(run_python("-m", "jaxflash", **{variable: "abacus"}))
    assert "abacus" in problem and remedy in problem


@pytest.mark.parametrize(
    ("broken", "words"),
    [(None, "have not been built"), ("_cpu", "CPU kernels failed"), ("_cuda", "CUDA kernels fail")],
)
def test_kernels_that_are_missing_or_broken(tmp_path, broken, words):
    copy = tmp_path / "jaxflash"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    if broken:
        (copy / f"{broken}.so").write_text("not a library")
    if broken == "_cuda":
        shutil.copy(loader._cpu().__file__, copy)
    # Without site, and with no other jaxflash on the path, no installed module can stand in.
    dependencies = tmp_path / "dependencies"
    dependencies.mkdir()
    for entry in Path(jax.__file__).parent.parent.iterdir():
        if "jaxflash" not in entry.name:
            (dependencies / entry.name).symlink_to(entry)
    result = run_python("-S", "-m", "jaxflash", folder=tmp_path, PYTHONPATH=str(dependencies))
    problem = only_problem(result)
    assert words in problem and "pip install" in problem


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (0, cuda_driver.Driver((12, 8), (H100, T4))),
        (100, cuda_driver.Driver((12, 8))),  # no device
        (803, cuda_driver.Driver((12, 8), error=803)),
        (34, None),  # the toolkit's stub
    ],
)
def test_the_driver_is_read_through_its_library(monkeypatch, status, expected):
    gpus = (H100, T4)

    def put(pointer, value):
        pointer._obj.value = value

    library = SimpleNamespace(
        cuInit=lambda flags: status,
        cuDriverGetVersion=lambda result: put(result, 12080),
        cuDeviceGetCount=lambda result: put(result, len(gpus)),
        cuDeviceGet=put,
        cuDeviceGetName=lambda result, size, device: setattr(
            result, "value", gpus[device.value].name.encode()
        ),
        cuDeviceGetAttribute=lambda result, attribute, device: put(
            result, divmod(gpus[device.value].architecture, 10)[(75, 76).index(attribute)]
        ),
    )
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": library}.get)
    assert cuda_driver.find() == expected
