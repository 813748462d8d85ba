"""`fuse`: from a Python function to the primitive that holds its jaxpr."""

import collections
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, overload

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from jax_cwise._core import arguments
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.compat import inline_jit
from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.explain import report
from jax_cwise._fuse.graph import Jaxpr
from jax_cwise._fuse.primitive import fuse_p

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")


class Fused(Protocol[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """Which work becomes kernels on a GPU, over how many leaves, and why the rest does not."""
        ...


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, T], /) -> Fused[P, T]: ...


@overload
def fuse(
    fn: Callable[P, T], *, reuse: str | Iterable[str] = (), implementation: Implementation = None
) -> Fused[P, T]: ...
@overload
def fuse(
    *, reuse: str | Iterable[str] = (), implementation: Implementation = None
) -> _Decorator: ...
def fuse(
    fn: Callable[..., Any] | None = None,
    *,
    reuse: str | Iterable[str] = (),
    implementation: Implementation = None,
) -> Any:
    """Makes the arithmetic that `fn` repeats for every leaf of a pytree run as one kernel.

    The result computes what `fn` computes, within rounding. Whatever a kernel cannot do, or would
    not do faster, is left to XLA. Its `explain` method takes the same arguments and says which is
    which. `fuse(grad(f))` is fused, while `grad(fuse(f))` runs `f` unfused; so does `vmap`.

    Args:
      fn: A function that `jax.jit` could trace. Arguments other than arrays are constants to it,
        and must be hashable. Without `fn`, the result is a decorator.
      reuse: Parameters of `fn` whose buffers the results may take over, if they are loop carries or
        donated. Their leaves pair with results in order, by shape and dtype.
      implementation: `"cuda"` to raise where kernels cannot be compiled or run, `"xla"` for none,
        or None to let the library choose.

    Examples:
      >>> @cwise.fuse(reuse="average")
      ... def track(average, params):
      ...     return jax.tree.map(lambda a, p: 0.75 * a + 0.25 * p, average, params)
      >>> trees = [jnp.zeros(2), jnp.zeros(3)], [jnp.ones(2), jnp.ones(3)]
      >>> track(*trees)[0].tolist()
      [0.25, 0.25]
      >>> print(track.explain(*trees))
      kernel 1: 2 leaves; arrays in: 2, out: 1; mul x2, add
    """
    arguments.check_implementation("fuse", implementation)
    reuse = (reuse,) if isinstance(reuse, str) else tuple(reuse)
    if fn is None:
        return functools.partial(fuse, reuse=reuse, implementation=implementation)
    if not callable(fn):
        raise TypeError(f"fuse: fn must be callable; got {type(fn).__name__}")
    signature = inspect.signature(fn) if reuse else None
    if signature and (unknown := [name for name in reuse if name not in signature.parameters]):
        raise ValueError(
            f"fuse: reuse must name some of {list(signature.parameters)}; got {unknown[0]!r}"
        )

    @inline_jit("call")
    def run(call: _Call, arrays: list[Array]) -> Any:
        jaxpr, constants, structure = _trace(fn, call, arrays)
        if _uses_refs(jaxpr.jaxpr):
            return call.apply(fn, arrays)  # JAX could not discharge them inside our primitive.
        reused = [len(constants) + i for i in _reused_arrays(signature, reuse, call, len(arrays))]
        results = fuse_p.bind(
            *constants,
            *arrays,
            jaxpr=jaxpr,
            returned=tuple(range(len(jaxpr.out_avals))),
            reuse=_pair(reused, jaxpr.in_avals, jaxpr.out_avals),
            implementation=implementation,
        )
        return structure.unflatten(results)

    @functools.wraps(fn)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return run(*_Call.split(args, kwargs))

    def explain(*args: Any, **kwargs: Any) -> str:
        jaxpr, _, _ = _trace(fn, *_Call.split(args, kwargs))
        return "no kernels: the function uses a Ref" if _uses_refs(jaxpr.jaxpr) else report(jaxpr)

    fused.explain = explain  # type: ignore[attr-defined]
    return fused


class _Call(NamedTuple):
    """A call's arguments, but for its arrays. It is a key of `jit`'s cache."""

    structure: Any
    # None for an array. The text tells apart values that compare equal, such as 0, 0.0 and -0.0.
    others: tuple[tuple[Any, str] | None, ...]

    @staticmethod
    def split(args: Any, kwargs: Any) -> tuple["_Call", list[Any]]:
        leaves, structure = jax.tree.flatten((args, kwargs))
        array_types = (Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
        others = tuple(
            None if isinstance(x, array_types) else (x, repr(x) if np.isscalar(x) else "")
            for x in leaves
        )
        arrays = [x for x, other in zip(leaves, others, strict=True) if other is None]
        return _Call(structure, others), arrays

    def apply(self, fn: Callable[..., T], arrays: Iterable[Any]) -> T:
        remaining = iter(arrays)
        leaves = [next(remaining) if other is None else other[0] for other in self.others]
        args, kwargs = self.structure.unflatten(leaves)
        return fn(*args, **kwargs)


def _trace(fn: Callable[..., Any], call: _Call, arrays: list[Any]) -> tuple[Jaxpr, list[Any], Any]:
    """A jaxpr that takes the arrays which `fn` closes over, those arrays, and the result's tree."""
    closed, result = jax.make_jaxpr(lambda xs: call.apply(fn, xs), return_shape=True)(arrays)
    constants = list(closed.consts)
    if constants and not _uses_refs(closed.jaxpr):
        evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        closed = jax.make_jaxpr(evaluate)(constants, *arrays)
    return closed, constants, jax.tree.structure(result)


def _uses_refs(jaxpr: Any) -> bool:
    return any(
        any(isinstance(var.aval, jax.ref.AbstractRef) for var in eqn.invars)
        or any(map(_uses_refs, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _reused_arrays(
    signature: inspect.Signature | None, reuse: Sequence[str], call: _Call, count: int
) -> list[int]:
    """The positions of the arrays in the named parameters, in the order of the signature."""
    if signature is None:
        return []
    positions = [_Position(i) for i in range(count)]
    bound = call.apply(signature.bind, positions).arguments
    leaves = jax.tree.leaves([value for name, value in bound.items() if name in reuse])
    return [int(x) for x in leaves if isinstance(x, _Position)]


class _Position(int):
    """Stands in for an array."""


def _pair(
    reused: list[int], arguments: Sequence[Aval], results: Sequence[Aval]
) -> tuple[tuple[int, int], ...]:
    """Gives each result the first free argument of its shape and dtype, as donation does."""
    free = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
    for i in reused:
        free[arguments[i].shape, arguments[i].dtype].append(i)
    queues = (free[aval.shape, aval.dtype] for aval in results)
    return tuple((result, queue.popleft()) for result, queue in enumerate(queues) if queue)
