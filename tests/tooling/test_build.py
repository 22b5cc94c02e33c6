"""The build's options, and how the package finds and checks its compiled modules."""

import importlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jaxflash._native import cuda_driver, loader

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture
def architectures(monkeypatch):
    """The module of that name, on a machine with no driver."""
    monkeypatch.syspath_prepend(ROOT / "cmake")
    module = importlib.import_module("architectures")
    monkeypatch.setattr(module.driver, "find", lambda: None)
    return module


@pytest.fixture
def install_gpus(architectures, monkeypatch):
    def install(*gpus, cuda=(13, 0)):
        driver = cuda_driver.Driver(cuda, tuple(cuda_driver.Gpu("a GPU", gpu) for gpu in gpus))
        monkeypatch.setattr(architectures.driver, "find", lambda: driver)

    return install


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", []),
        ("none", []),
        (" None ", []),
        ("90", [90]),
        ("80;90a", [80, 90]),
        ("9.0 8.0", [80, 90]),
        ("sm_120", [120]),
        ("sm90, compute_86,90", [86, 90]),
        ("10.0;9.0+PTX;80-real", [80, 90, 100]),
        ("10.7", [100]),
        ("all", [80, 86, 90, 100, 120]),
    ],
)
def test_architectures_as_people_type_them(architectures, setting, expected):
    assert architectures.choose(setting) == expected


@pytest.mark.parametrize("word", ["75", "sm_70", "91", "9", "hopper", "900", "9.0.0", "none"])
def test_other_architectures_are_refused_by_name(architectures, word):
    with pytest.raises(ValueError, match=f"JAXFLASH_CUDA_ARCHS has '{word}'"):
        architectures.choose(f"80,{word}")


def test_a_build_compiles_for_the_gpus_that_it_sees(architectures, install_gpus):
    install_gpus(90, 75, 120, 90)
    assert architectures.choose("") == architectures.choose("native") == [90, 120]
    assert architectures.choose("80,native") == [80, 90, 120]
    assert architectures.choose("none") == []


@pytest.mark.parametrize(
    ("gpu", "target"), [(87, 87), (88, 80), (103, 103), (107, 100), (122, 120), (130, 120)]
)
def test_a_build_serves_every_gpu_that_it_can(architectures, install_gpus, gpu, target):
    install_gpus(gpu)
    assert architectures.choose("") == [target]
    assert architectures.omissions("") == []
    assert cuda_driver.serves(target, gpu)


@pytest.mark.parametrize(("built", "gpu"), [(80, 87), (86, 87), (87, 89), (100, 101), (103, 100)])
def test_machine_code_that_a_gpu_of_its_generation_cannot_run(built, gpu):
    assert not cuda_driver.serves(built, gpu)


def test_a_build_says_which_gpus_it_leaves_out(architectures, install_gpus, monkeypatch):
    install_gpus(75, 90, 75, 101)
    turing, thor = architectures.omissions("")
    assert "(sm_75)" in turing and "(sm_101)" in thor
    assert architectures.omissions("90") == architectures.omissions("none") == []
    monkeypatch.setattr(
        architectures.driver, "find", lambda: cuda_driver.Driver((13, 0), error=803)
    )
    assert "error 803" in architectures.omissions("")[0]


def test_native_needs_a_supported_gpu(architectures, install_gpus):
    with pytest.raises(ValueError, match="shows no GPU"):
        architectures.choose("native")
    install_gpus(75)
    assert architectures.choose("") == []
    with pytest.raises(ValueError, match="shows sm_75"):
        architectures.choose("native")


def test_the_extra_suits_the_driver(architectures, install_gpus):
    assert architectures.extra() == ""
    install_gpus(75)
    assert architectures.extra() == ""
    extras = SETTINGS["project"]["optional-dependencies"]
    for cuda, extra in [((12, 8), "cuda12"), ((13, 0), "cuda13")]:
        install_gpus(90, cuda=cuda)
        assert architectures.extra() == extra
        assert extras[extra] == [f"jax[{extra}]>={loader._OLDEST_JAX}"]


@pytest.fixture
def check_toolkit(architectures, tmp_path):
    def check(release, setting, complaint=""):
        nvcc = tmp_path / "nvcc"
        version = f"echo 'Cuda compilation tools, release {release}, V0'"
        failure = f"[ $1 = --version ] || {{ echo '{complaint}' >&2; exit 1; }}"
        nvcc.write_text(f"#!/bin/sh\n{version}\n{failure if complaint else ''}\n")
        nvcc.chmod(0o755)
        importlib.import_module("toolkit").check(str(nvcc), setting)

    return check


@pytest.mark.parametrize(
    ("setting", "too_old", "enough"),
    [
        ("90", "11.8", "13.0"),
        ("all", "12.6", "12.8"),
        ("80 121", "12.8", "12.9"),
        ("103 110", "12.9", "13.0"),
    ],
)
def test_an_old_toolkit_is_refused(check_toolkit, setting, too_old, enough):
    check_toolkit(enough, setting)
    with pytest.raises(ValueError, match=f"or later, but .* is CUDA {too_old}. Set CUDACXX"):
        check_toolkit(too_old, setting)


def test_a_build_for_this_machine_must_suit_its_driver(check_toolkit, install_gpus):
    install_gpus(90, cuda=(12, 4))
    check_toolkit("13.0", "90")
    for setting in ("", "native"):
        check_toolkit("12.8", setting)
        with pytest.raises(ValueError, match=r"driver is for CUDA 12\.4.*580.*CUDACXX"):
            check_toolkit("13.0", setting)


@pytest.mark.parametrize(
    ("release", "function", "glibc", "mended"),
    [("13.0", "rsqrt", "2.42", "13.2"), ("12.8", "cospi", "2.41", "13.0")],
)
def test_a_toolkit_that_clashes_with_glibc(check_toolkit, release, function, glibc, mended):
    clash = f'exception specification is incompatible with that of previous function "{function}"'
    with pytest.raises(ValueError, match=f"over {function} .* glibc {glibc} .* CUDA {mended} or"):
        check_toolkit(release, "90", clash)
    check_toolkit(release, "90", "unsupported GNU version")  # which CMake shows itself


@pytest.mark.parametrize(
    ("libc", "fetched"),
    [(("glibc", "2.9"), "13.0.88"), (("glibc", "2.41"), "13.0.88"), (("glibc", "2.42"), "13.2.86")],
)
def test_the_fetched_toolkit_suits_glibc(architectures, monkeypatch, libc, fetched):
    monkeypatch.setenv("JAXFLASH_CUDA_ARCHS", "80")
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(platform, "libc_ver", lambda: libc)
    releases = ["13.0.88", "13.1.115", "13.2.78", "13.2.86", "13.3.73"]
    for requirement in importlib.import_module("build_backend").cuda_requirements():
        assert list(Requirement(requirement).specifier.filter(releases)) == [fetched]


@pytest.mark.parametrize(("program", "words"), [("true", "no CUDA release"), ("/", "Cannot run")])
def test_a_program_that_is_not_nvcc_is_refused(program, words):
    command = [sys.executable, ROOT / "cmake" / "toolkit.py", program, "90"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("has_nvcc", [False, True])
@pytest.mark.parametrize("setting", ["none", "80", "80 90"])
def test_a_build_downloads_only_what_it_needs(architectures, monkeypatch, setting, has_nvcc):
    monkeypatch.setenv("JAXFLASH_CUDA_ARCHS", setting)
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name if has_nvcc else None)
    requirements = " ".join(importlib.import_module("build_backend").cuda_requirements())
    assert ("nvcc" in requirements) == (setting != "none" and not has_nvcc)


def test_cmake_gets_a_list_or_a_plain_message():
    def ask(*words):
        command = [sys.executable, ROOT / "cmake" / "architectures.py", *words]
        return subprocess.run(command, capture_output=True, text=True)

    assert ask("90a", "8.0").stdout == "80 90\n"
    refusal = ask("volta")
    assert refusal.returncode == 1
    assert refusal.stderr.startswith("JAXFLASH_CUDA_ARCHS has 'volta'")


@pytest.mark.parametrize("architecture", [90, None])
def test_the_rebuild_hint_is_a_valid_setting(
    architectures, install_gpus, monkeypatch, architecture
):
    install_gpus(90)
    monkeypatch.setattr(loader, "cuda_architectures", lambda: (80,))
    assignment, command = loader.rebuild_hint(architecture).split(" ", 1)
    assert architectures.choose(assignment.removeprefix("JAXFLASH_CUDA_ARCHS=")) == [80, 90]
    assert "pip install" in command


def jaxlib_for(python):
    """The versions that a build on this Python may use."""
    requirements = map(Requirement, SETTINGS["build-system"]["requires"])
    (found,) = (
        requirement.specifier
        for requirement in requirements
        if requirement.name == "jaxlib" and requirement.marker.evaluate({"python_version": python})
    )
    return found


def test_each_python_builds_on_the_oldest_jaxlib_that_it_has():
    assert jaxlib_for("3.11") == jaxlib_for("3.14") == f"=={loader._OLDEST_JAX}"
    assert jaxlib_for("3.15") == "==0.11.1"
    assert "99" in jaxlib_for("3.16")
    for module in filter(None, (loader._cpu(), loader._cuda())):
        assert module.jaxlib_version in jaxlib_for(sysconfig.get_python_version())


def test_uv_rebuilds_for_the_settings_that_the_setup_script_does():
    script, keys = (ROOT / "scripts" / "setup").read_text(), SETTINGS["tool"]["uv"]["cache-keys"]
    variables = set(re.findall(r"\$\{(\w+):-\}", script))
    assert variables == {key["env"] for key in keys if "env" in key}


def test_architectures_share_a_ptx_only_where_the_sources_do_not_differ():
    sources = "".join(path.read_text() for path in (ROOT / "csrc").rglob("*.*"))
    conditions = set(re.findall(r"__CUDA_ARCH\w*\b(?: *[<>=!]+ *\d+)?", sources))
    cmake = (ROOT / "cmake" / "cuda.cmake").read_text()
    changes = re.search(r"change IN ITEMS ([\d ]+)", cmake)[1].split()
    known = {f"__CUDA_ARCH__ {sign} {change}0" for change in changes for sign in (">=", "<")}
    assert conditions - known == {"__CUDA_ARCH__"}


def test_the_cuda_module_names_its_toolkit():
    if loader._cuda() is None:
        pytest.skip("needs a CUDA build")
    assert loader._release(loader.built_with()[1]) >= (12, 8)


def test_a_jaxlib_older_than_the_build_is_refused(monkeypatch):
    monkeypatch.setattr(loader._cpu(), "jaxlib_version", "99.0.0")
    with pytest.raises(ImportError, match=r"needs jaxlib 99\.0\.0 or later.*pip install"):
        loader.register.__wrapped__()


def test_a_checkout_uses_the_installed_modules_or_says_how_to_build(tmp_path):
    checkout, installed = tmp_path / "checkout", tmp_path / "installed"
    for folder in (checkout, installed):
        (folder / "jaxflash").mkdir(parents=True)
        (folder / "jaxflash" / "__init__.py").touch()
    shutil.copytree(Path(loader.__file__).parent, checkout / "jaxflash" / "_native")
    shutil.copy(loader._cpu().__file__, installed / "jaxflash")
    dependencies = os.pathsep.join(filter(None, sys.path))
    code = f"""
import os, sys, jax
sys.path[1:] = [path for path in sys.path[1:] if not os.path.isdir(path + "/jaxflash")]
from jaxflash._native import loader
try:
    loader._cpu()
except ImportError as error:
    print(error)
sys.path.append({str(installed)!r})
print(loader._cpu().__file__)
"""
    # Without site, an editable install cannot redirect the import.
    result = subprocess.run(
        [sys.executable, "-S", "-c", code],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": dependencies, "PYTHONSAFEPATH": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    complaint, found = result.stdout.splitlines()
    assert "have not been built" in complaint and "pip install" in complaint
    assert Path(found).parent == installed / "jaxflash"
