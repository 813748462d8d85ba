"""Compiles calls side by side, while the thread that lowers the program goes on."""

import concurrent.futures
import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_cwise._fuse.codegen import nvrtc, source
from jax_cwise._fuse.codegen.call import Call
from jax_cwise._fuse.codegen.jobs import Jobs
from jax_cwise._fuse.codegen.table import Launches

_MOST_THREADS = 8  # Each NVRTC at work takes its own memory.


class Generated(NamedTuple):
    call: Call
    launches: Launches
    code: concurrent.futures.Future[dict[str, Any]]  # The custom call's attributes that hold it.


Generate = Callable[[Call], Generated]


@contextlib.contextmanager
def running(targets: Sequence[int | None]) -> Iterator[Generate]:
    """`targets` are those of `routes.targets`."""

    @functools.cache  # Calls often share a source, and `compile_source` caches only finished work.
    def start(text: str) -> concurrent.futures.Future[dict[str, Any]]:
        return pool.submit(_code, text, targets)

    def generate(call: Call) -> Generated:
        launches = Launches(Jobs(call))
        return Generated(call, launches, start(source.write(call, launches)))

    with concurrent.futures.ThreadPoolExecutor(_MOST_THREADS, "jax_cwise") as pool:
        yield generate


def _code(text: str, targets: Sequence[int | None]) -> dict[str, Any]:
    images = {"": nvrtc.compile_source(text, targets[0])}
    images |= {f"_{card}": nvrtc.compile_source(text, card) for card in targets[1:]}
    code: dict[str, Any] = {"awaits": all(image.capability >= 90 for image in images.values())}
    for suffix, image in images.items():
        code[f"image{suffix}"] = image.code
        code[f"digest{suffix}"] = hashlib.sha256(image.code).hexdigest()
    return code
