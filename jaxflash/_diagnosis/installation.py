"""What `python -m jaxflash` finds out about the build, the driver and the devices."""

import contextlib

import jax

from jaxflash._diagnosis import self_check
from jaxflash._diagnosis.report import Report
from jaxflash._native import compiler, cuda_driver, kernel_cache, loader
from jaxflash._native.pip import PIP
from jaxflash._primitives import backends

_START_ERRORS = (RuntimeError, AssertionError)  # JAX asserts that some platform starts.


def examine(report: Report, driver: cuda_driver.Driver | None) -> None:
    try:
        cuda_version = _examine_build(report)
    except ImportError as error:
        report.problem(str(error))
        return

    outdated = None
    if driver and driver.error:
        report.problem(
            f"The NVIDIA driver fails to start, with CUDA error {driver.error}. Run nvidia-smi to "
            "see why. After an update of the driver, restart the machine."
        )
    if driver and driver.gpus:
        if cuda_version and (outdated := cuda_driver.too_old(driver, cuda_version)):
            report.problem(outdated)
        _examine_unseen_gpus(report, driver)

    for device in _devices(report):
        report.heading(f"Device {device.platform}:{device.id}, {device.device_kind}")
        for dtype in self_check.TOLERANCES:
            if outdated and device.platform != "cpu":
                report.fact(dtype, "unusable")
            else:
                report.fact(dtype, _examine_kernel(report, dtype, device))
        if device.platform != "cpu" and not report.problems:
            report.fact("functions", _examine_compiler(report, device))


def _examine_build(report: Report) -> str | None:
    """Returns the version of CUDA that the build used, if it used any."""
    jaxlib_version, cuda_version = loader.built_with()
    architectures = " ".join(f"sm_{number}" for number in loader.cuda_architectures())
    report.heading("Built with")
    report.fact("jaxlib", jaxlib_version)
    report.fact("CUDA", cuda_version or "none")
    report.fact("GPU architectures", architectures or "none")
    loader.register()
    return cuda_version


def _examine_unseen_gpus(report: Report, driver: cuda_driver.Driver) -> None:
    """Reports the driver's GPUs if JAX has none."""
    try:
        jax.local_devices(backend="cuda")
        return
    except _START_ERRORS as error:
        complaint = str(error)
    report.heading("GPUs that JAX does not see")
    for gpu in driver.gpus:
        report.fact(f"sm_{gpu.architecture}", gpu.name)
    platforms = jax.config.jax_platforms
    if platforms and not {"cuda", "gpu"} & {*platforms.split(",")}:
        report.fact("left out by", f"JAX_PLATFORMS={platforms}")
        return

    extra = cuda_driver.cuda_extra(driver)
    remedy = f"{PIP} install 'jax[{extra}]'"
    if (other := loader.installed_cuda_extra()) not in (None, extra):
        remedy = f"{PIP} uninstall jax-{other}-plugin jax-{other}-pjrt && {remedy}"
    update = "Update the driver to release 525 or later. " if driver.cuda[0] < 12 else ""
    report.problem(
        f"The driver shows a GPU, but JAX does not: {complaint}\n"
        f"{update}JAX needs the {extra} extra. Run: {remedy}"
    )
    if not loader.cuda_architectures():
        report.problem(f"This build has no GPU kernels. Run: {loader.rebuild_hint(None)}")


def _devices(report: Report) -> list[jax.Device]:
    """Those of the default back end, then the CPU's."""
    try:
        devices = list(jax.local_devices())
    except _START_ERRORS as error:
        report.problem(
            f"JAX cannot start: {str(error) or 'it found no device'}\n"
            "Check JAX_PLATFORMS and nvidia-smi. With JAX_PLATFORMS=cpu, JAX uses the CPU alone."
        )
        return []
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        devices += [cpu for cpu in jax.local_devices(backend="cpu") if cpu not in devices]
    return devices


def _examine_kernel(report: Report, dtype: str, device: jax.Device) -> str:
    try:
        kernel = backends.describe_backend(dtype, device)
    except RuntimeError as error:
        report.problem(str(error))
        return "unusable"
    try:
        return f"{kernel}: self-check passed, error {self_check.run(dtype, device):.0e}"
    except Exception as error:
        report.problem(
            f"The self-check of {kernel} failed in {dtype}: {error}\n"
            "If the device is free and a fresh build fails too, report this output as a bug. "
            'Meanwhile, implementation="xla" runs plain JAX.'
        )
        return f"{kernel}: self-check FAILED"


def _examine_compiler(report: Report, device: jax.Device) -> str:
    """On a GPU, `mask_mod` and `score_mod` are compiled at run time."""
    try:
        name = compiler.installed_nvrtc().name
        error = self_check.run("bfloat16", device, has_functions=True)
    except Exception as failure:
        report.problem(f"The self-check of mask_mod and score_mod failed: {failure}")
        return "self-check FAILED"
    return f"{name}, cached in {kernel_cache.folder()}: self-check passed, error {error:.0e}"
