"""Compiles kernels side by side, while the thread that lowers the program goes on."""

import concurrent.futures
import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax_cwise._compiler.cuda import nvrtc

_MOST_THREADS = 8  # Each NVRTC at work takes its own memory.

# For each source, the attributes of a custom call that hold its code.
Code = Mapping[str, concurrent.futures.Future[dict[str, Any]]]


@contextlib.contextmanager
def compiling(sources: Iterable[str], targets: Sequence[int | None]) -> Iterator[Code]:
    """Yields the code of each source, for the compute capabilities from `routes.targets`."""
    with concurrent.futures.ThreadPoolExecutor(_MOST_THREADS, "jax_cwise") as pool:
        yield {source: pool.submit(_code, source, targets) for source in dict.fromkeys(sources)}


def _code(source: str, targets: Sequence[int | None]) -> dict[str, Any]:
    images = {"": nvrtc.compile_source(source, targets[0])}
    images |= {f"_{card}": nvrtc.compile_source(source, card) for card in targets[1:]}
    code: dict[str, Any] = {"awaits": all(image.capability >= 90 for image in images.values())}
    for suffix, image in images.items():
        code[f"image{suffix}"] = image.code
        code[f"digest{suffix}"] = hashlib.sha256(image.code).hexdigest()
    return code
