"""Several devices, on any machine."""

import jax

SIMULATED_DEVICES = 8


def several_devices(processes: int = 1) -> list[jax.Device]:
    """The accelerators if there are at least two, and otherwise simulated CPU devices.

    Call it before anything else uses a device.
    """
    jax.config.update("jax_num_cpu_devices", max(SIMULATED_DEVICES // processes, 1))
    platforms = jax.config.jax_platforms
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
    if jax.device_count() > 1:
        return jax.devices()
    jax.config.update("jax_default_device", jax.local_devices(backend="cpu")[0])
    return jax.devices("cpu")
