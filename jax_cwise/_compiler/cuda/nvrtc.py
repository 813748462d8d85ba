"""NVIDIA's run-time compiler, which comes with JAX's CUDA build."""

import ctypes
import functools
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_cwise._compiler.cuda import disk_cache, nvrtc_library
from jax_cwise._core import native

# A value may be computed in two kernels, which must agree: `x * s - max(x * s)` has to reach 0.
# It would not if one of them contracted the product and the difference to one rounding.
_OPTIONS: tuple[str, ...] = ("--std=c++17", "-default-device", "--fmad=false")
# Otherwise NVRTC lifts the process's limit, and two at once may leave it lifted.
_OPTIONS += ("--modify-stack-limit=false",)


class Image(NamedTuple):
    code: bytes
    capability: int  # What it was compiled for, such as 90.


@functools.cache
def why_unavailable() -> str | None:
    try:
        nvrtc_library.load()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        return (
            f"fuse needs NVRTC, and none that suits the driver loaded ({cause}). "
            "Install JAX's CUDA build, with pip install 'jax[cuda13]' or 'jax[cuda12]'."
        )
    return None


def version() -> tuple[int, int]:
    return nvrtc_library.version(nvrtc_library.load())


@functools.lru_cache(maxsize=512)
def compile_source(source: str, capability: int | None) -> Image:
    """Returns machine code for a GPU that NVRTC knows, or else PTX for the driver to finish."""
    known = _known_capabilities()
    target = max(c for c in known if c <= (capability or native.OLDEST_CAPABILITY))
    kind, architecture = ("CUBIN", "sm") if target == capability else ("PTX", "compute")
    inputs = source, native.kernels().headers, (*_OPTIONS, f"-arch={architecture}_{target}"), kind
    return Image(disk_cache.cached(lambda: _compile(*inputs), (full_version(), *inputs)), target)


@functools.cache
def full_version() -> bytes:
    """Returns NVRTC's full version, such as V13.0.88, which only its output states.

    Even an empty program takes it 40 ms, so the answer is cached for each file of the library.
    """

    def ask() -> bytes:
        return b" ".join(re.findall(rb"V\d+\.\d+\.\d+|CL-\d+", _compile("", {}, (), "PTX")))

    file = pathlib.Path(nvrtc_library.load()._name)
    if not file.is_absolute():  # Only the loader knows where it is.
        return ask()
    return disk_cache.cached(ask, (file, file.stat().st_size, file.stat().st_mtime_ns))


def _compile(source: str, headers: Mapping[str, str], options: Sequence[str], kind: str) -> bytes:
    program = ctypes.c_void_p()
    texts, names = _strings(*headers.values()), _strings(*headers)
    arguments = source.encode(), b"fused.cu", len(names), texts, names
    _call("nvrtcCreateProgram", ctypes.byref(program), *arguments)
    try:
        if nvrtc_library.load().nvrtcCompileProgram(program, len(options), _strings(*options)):
            log = _read(program, "ProgramLog").decode().rstrip("\0")
            raise RuntimeError(f"jax_cwise generated code that does not compile:\n{log}\n{source}")
        return _read(program, kind)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _known_capabilities() -> list[int]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", capabilities)
    return list(capabilities)


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


def _strings(*texts: str) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _call(function: str, *args: object) -> None:
    if status := getattr(nvrtc_library.load(), function)(*args):
        raise RuntimeError(f"{function} failed with NVRTC error {status}")
