"""Runs the real kernels and handlers on CPU devices.

The host's compiler builds them, and generated source too, into build/emulator. Each CUDA thread is
a fibre. Inline PTX becomes a call to the function of its opcode's name in include/device.h, which
is where a new intrinsic goes too.

It is stricter than a GPU:

- Results and scratch start as NaNs. A write outside them is an error, and so is an element of a
  result that nobody wrote. A new op that has scratch goes in the list in targets.cc.
- Warps and blocks run in varying orders, so a missing barrier changes the result.
- A warp that splits at a shuffle, or a kernel that is first loaded at its launch, is an error.
- test_emulator.py runs every path through the traversals, and a loop, under AddressSanitizer.
"""

import contextlib
import ctypes
import functools
from unittest import mock

import jax

from emulator import build
from jax_cwise._compiler.cuda import nvrtc
from jax_cwise._compiler.frontend import cpu
from jax_cwise._core import native, routes

# What the lowering is told of the CPU. No real card has this capability.
CAPABILITIES = (91,)
# Programs that were lowered with and without the emulator must not meet in JAX's caches.
_cache_key = jax.make_user_context()


@functools.cache
def _library():
    """The emulator, with its targets registered."""
    library = ctypes.CDLL(build.library())
    library.TargetName.restype = ctypes.c_char_p
    library.TargetHandler.restype = ctypes.c_void_p
    for i in range(library.TargetCount()):
        op = library.TargetName(i).decode()
        handler = jax.ffi.pycapsule(ctypes.c_void_p(library.TargetHandler(i)))
        for name in native.target_name(op), native.lone_target_name(op):
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return library


@contextlib.contextmanager
def cpu_as_gpu(cache_key="emulated"):
    """Programs for CPU devices are lowered as for a GPU, and run in the emulator."""
    runtime = _library()._name
    choose, capabilities, compile_source = routes.choose, routes.capabilities, nvrtc.compile_source

    def is_for_cpu(ctx):
        return tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)

    def choose_as_on_a_gpu(name, ctx, implementation, on_gpu, **options):
        return choose(name, ctx, implementation, on_gpu or is_for_cpu(ctx), **options)

    def compile_for_either(source, capability):
        if capability not in CAPABILITIES:
            return compile_source(source, capability)
        return nvrtc.Image(bytes(build.generated(source, runtime)), capability)

    with (
        _cache_key(cache_key),
        mock.patch.object(routes, "choose", choose_as_on_a_gpu),
        mock.patch.object(
            routes,
            "capabilities",
            lambda ctx: CAPABILITIES if is_for_cpu(ctx) else capabilities(ctx),
        ),
        mock.patch.object(cpu, "has_loops", lambda _: False),  # The CPU's own target stays out.
        mock.patch.object(nvrtc, "compile_source", compile_for_either),
    ):
        yield


def substitute_image(ptx, source, headers):
    """The emulator cannot run the PTX in a stored program, but can run what it was made from."""
    library = build.generated(source, _library()._name, native.OLDEST_CAPABILITY, headers)
    _library().SubstituteImage(ptx, bytes(library))


@contextlib.contextmanager
def overlapping(offset):
    """Puts each call's first result `offset` bytes into its first operand."""
    _library().SetOverlap(offset)
    try:
        yield
    finally:
        _library().SetOverlap(-1)
