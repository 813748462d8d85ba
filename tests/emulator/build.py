"""Compiles `kernels/`, and the source that `fuse` generates, with the host's compiler."""

import concurrent.futures
import functools
import hashlib
import os
import pathlib
import re
import subprocess

import filelock
import jax
import jaxlib

HERE = pathlib.Path(__file__).parent
KERNELS = HERE.parent.parent / "kernels"
CACHE = HERE.parent.parent / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
# The sanitizer does not follow our fibres from stack to stack.
SANITIZE = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover", "--param=asan-stack=0"]
FLAGS = ["-std=c++17", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off"]
FLAGS += ["-fno-gnu-unique", f"-I{HERE / 'include'}"]


def for_the_host(cuda):
    """CUDA C++ with calls in place of its inline PTX, and kernels that take references."""

    def call(asm):
        operands = re.findall(r'"=?\w"\(([^()]*)\)', asm["operands"])
        return f"ptx::{asm['opcode'].replace('.', '_')}({', '.join(operands)});"

    asm = r'asm(?: volatile)?\("(?P<opcode>[\w.]+)[^"]*"(?P<operands>.*?)\);'
    cuda = re.sub(asm, call, cuda, flags=re.DOTALL)
    cuda = re.sub(r"__shared__ \w+ (\w+)\[.*;", r"\g<0> emulator::UseShared(\1, sizeof \1);", cuda)
    return re.sub(r"__grid_constant__ (.+) (\w+)(?=[,)])", r"\1& \2", cuda)


def read_folder(folder):
    files = (
        path for path in sorted(folder.rglob("*")) if path.suffix in (".h", ".cuh", ".cc", ".cu")
    )
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def cached(name, inputs, make):
    """The path of a file that `make(path)` writes, once for all processes with these inputs."""
    path = CACHE / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]}-{name}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            unfinished = path.with_name(f"unfinished-{path.name}")
            make(unfinished)
            unfinished.rename(path)
    return path


def host_copy(files):
    def write(folder):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(for_the_host(text))

    return cached("source", [files, pathlib.Path(__file__).read_text()], write)


def compile_to(output, *arguments, source=None):
    command = [COMPILER, *FLAGS, *map(str, arguments), "-o", output]
    env = {**os.environ, "LD_PRELOAD": ""}  # The compiler needs no sanitizing.
    run = subprocess.run(command, input=source, env=env, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{run.stderr[:4000]}")


def device_flags(capability):
    # The sanitized runs are small, and optimising them would take longer than running them.
    # Without the last flag, GCC 12 crashes on some conversions of a comparison.
    options = ["-O0", *SANITIZE] if SANITIZED else ["-O1", "-fno-tree-ter"]
    return [*options, f"-D__CUDA_ARCH__={capability}0", "-include", "device.h", "-x", "c++"]


def library():
    """The ops, their handlers and the emulator, as one shared library."""
    kernels, emulator = read_folder(KERNELS), read_folder(HERE)
    folder = host_copy(kernels)
    headers = {n: text for n, text in (kernels | emulator).items() if n.endswith((".h", ".cuh"))}

    def compile_object(path):
        if path.suffix == ".cu":
            flags, included = device_flags(90), headers
        else:
            sanitize = SANITIZE if SANITIZED and path.name != "grid.cc" else []
            flags = ["-O2", "-fcf-protection=none"] if path.name == "grid.cc" else sanitize
            included = {name: text for name, text in headers.items() if name.endswith(".h")}
        inputs = path.read_text(), included, FLAGS, flags, jaxlib.__version__
        includes = f"-I{folder}", f"-I{jax.ffi.include_dir()}"
        return cached(
            f"{path.stem}.o",
            inputs,
            lambda output: compile_to(output, *flags, *includes, "-c", path),
        )

    sources = [*folder.glob("ops/*.cu"), *folder.glob("host/**/*.cc"), *HERE.glob("*.cc")]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = sorted(pool.map(compile_object, sources))
    # -Bsymbolic keeps our cudaLaunchKernelExC apart from any real one in the process.
    flags = ["-shared", "-Wl,-Bsymbolic", *(SANITIZE if SANITIZED else [])]
    return cached("emulator.so", objects, lambda output: compile_to(output, *flags, *objects))


@functools.cache
def _current_headers():
    return host_copy(read_folder(KERNELS / "device"))


def generated(source, runtime, capability=90, headers=None):
    """A library that holds a generated kernel, and calls into the emulator at `runtime`."""
    folder = _current_headers() if headers is None else host_copy(headers)
    arguments = [*device_flags(capability), f"-I{folder}", "-", "-shared", "-Wl,-Bsymbolic"]
    arguments += ["-x", "none", runtime]
    source = for_the_host(source)
    return cached(
        "generated.so",
        (source, arguments),
        lambda output: compile_to(output, *arguments, source=source),
    )
