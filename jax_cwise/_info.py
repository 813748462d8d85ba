"""What is installed, and what will run."""

import collections
import dataclasses
import platform

import jax

from jax_cwise._compiler.cuda import nvrtc
from jax_cwise._compiler.llvm import runtime
from jax_cwise._core import native


@dataclasses.dataclass(frozen=True)
class Info:
    """Prints as a report.

    Attributes:
      implementation: `"cuda"` or `"xla"`: what ops choose on the default device.
      reason: Why, with the fix if something is amiss.
      details: The report's other lines, by their labels.
    """

    implementation: str
    reason: str
    details: dict[str, str]

    def __repr__(self) -> str:
        lines = {**self.details, "ops run with": f"{self.implementation}, as {self.reason}"}
        width = max(map(len, lines))
        return "\n".join(f"{label:{width}}  {text}" for label, text in lines.items())


def info() -> Info:
    """Reports versions, devices and the build, and which implementation will run and why.

    This starts JAX's backend. `python -m jax_cwise` prints the same, and runs a self-check.

    Examples:
      >>> cwise.info().implementation in ("cuda", "xla")
      True
    """
    from importlib.metadata import version  # Slow to import.

    devices = jax.local_devices()
    kinds = collections.Counter(map(_describe, devices))
    has_a_gpu = bool(native.capabilities(devices))
    details = {
        "jax_cwise": version("jax_cwise"),
        "jax": f"{jax.__version__}, jaxlib {version('jaxlib')}",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "CPU loops": _loops_on_the_cpu(),
        **_build(has_a_gpu),
    }
    if not has_a_gpu:
        advice = "On a machine with one, install the cuda13 or cuda12 extra."
        return Info("xla", f"JAX's default device is not an NVIDIA GPU. {advice}", details)
    if reason := native.why_unavailable(native.capabilities(devices)):
        return Info("xla", reason, details)
    return Info("cuda", "the kernels suit this GPU and its driver.", details)


def _loops_on_the_cpu() -> str:
    if reason := runtime.why_unavailable():
        return f"stay with XLA, as {reason}"
    return f"get kernels with {runtime.instruction_set()}"


def _describe(device: jax.Device) -> str:
    gpu = native.capability(device)
    return device.device_kind + (f" (architecture {gpu})" if gpu else "")


def _build(has_a_gpu: bool) -> dict[str, str]:
    ffi = f"jaxlib has {native.dotted(native.jaxlib_ffi_version())}"
    if reason := native.why_not_registered():
        status = f"unavailable, as {reason}" if has_a_gpu else "none, and only a GPU needs them"
        return {"GPU kernels": status, "FFI": ffi}
    module = native.kernels()
    driver, built = module.driver_version(), native.cuda_release(module.cuda_version)
    return {
        "GPU kernels": f"CUDA {built}, for {module.architectures}",
        "driver": f"supports CUDA {native.cuda_release(driver)}" if driver else "none",
        "NVRTC": nvrtc.why_unavailable() or native.dotted(nvrtc.version()),
        "FFI": f"built for {native.dotted(module.ffi_version)}, {ffi}",
    }
