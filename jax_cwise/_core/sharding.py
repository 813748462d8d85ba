"""What arrays' types say about how they are spread over a mesh."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

Aval = Any  # A `jax.core.ShapedArray`, whose attributes differ between versions of JAX.


def varying(x: Array) -> frozenset[Hashable]:
    """The manual axes of a `shard_map` over which `x` varies."""
    return jax.typeof(x).manual_axis_type.varying


def spec_of(aval: Aval) -> tuple[Any, ...]:
    """The Explicit mesh axes, if any, that split each of the array's axes."""
    return tuple(aval.sharding.spec.partitions)


def mesh_axes(spec: Sequence[Any]) -> tuple[Hashable, ...]:
    """The names in a spec."""
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return tuple(name for entry in entries for name in entry if name is not None)


def mesh_of(avals: Sequence[Aval]) -> Any:
    """The mesh in the arrays' types, or None. Constants made outside a mesh have none."""
    meshes = (aval.sharding.mesh for aval in avals if hasattr(aval, "sharding"))  # Not a token.
    return next((mesh for mesh in meshes if not mesh.empty), None)


def reshard_like(x: Array, aval: Aval) -> Array:
    """`x`, sharded as the type `aval` is."""
    return x if spec_of(jax.typeof(x)) == spec_of(aval) else jax.reshard(x, aval.sharding)


def owes_a_sum(aval: Aval) -> bool:
    """Whether the array, or its cotangent, is unreduced."""
    return any(
        kind.reduced or kind.unreduced for kind in (aval.sharding.spec, aval.manual_axis_type)
    )


def is_unsharded(aval: Aval) -> bool:
    """Whether the type has the array whole on each device, with no sum still to be taken."""
    return not any(spec_of(aval)) and not owes_a_sum(aval)


def settled(function: str, x: Array) -> Array:
    """`x` without a sum that it, or its cotangent, still owes.

    Results are not made `reduced` again: up to JAX 0.11 that counts a constant cotangent once
    for each replica.
    """
    aval = jax.typeof(x)
    if aval.sharding.spec.unreduced:
        raise ValueError(f"{function}: an operand of type {aval} is unreduced; reshard it first")
    if not aval.sharding.spec.reduced:
        return x
    return jax.reshard(x, NamedSharding(aval.sharding.mesh, PartitionSpec(*spec_of(aval))))


def vary(x: Array, axes: frozenset[Hashable]) -> Array:
    """`x`, varying over at least these manual axes."""
    if not (missing := axes - varying(x)):
        return x
    in_order = tuple(
        name for name in jax.sharding.get_abstract_mesh().axis_names if name in missing
    )
    return lax.pcast(x, in_order, to="varying")


def vary_together(leaves: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
    """Makes the operands of each leaf vary over the same manual axes.

    The transpose of this cast is the `psum` that the gradient of a replicated operand needs.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(leaves)
    return _cast_operands(leaves, lambda _, leaf: frozenset().union(*map(varying, leaf)), vary)


def shard_together(leaves: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
    """Splits the operands of each leaf alike, so that a kernel sees shards that belong together.

    Broadcasting lets a replicated operand meet a sharded one. This only slices the former.
    """
    mesh = mesh_of([jax.typeof(x) for leaf in leaves for x in leaf])
    if mesh is None:
        return list(leaves)

    def common_spec(x: Array, leaf: Sequence[Array]) -> tuple[Any, ...]:
        specs = [spec_of(jax.typeof(operand)) for operand in leaf]
        specs.insert(0, spec_of(jax.typeof(x)))  # A clash is left for the type check.
        return tuple(
            next((s[axis] for s in specs if axis < len(s) and s[axis] and size != 1), None)
            for axis, size in enumerate(x.shape)
        )

    def reshard(x: Array, spec: tuple[Any, ...]) -> Array:
        aval = jax.typeof(x)
        if spec_of(aval) == spec:
            return x
        return jax.reshard(x, NamedSharding(mesh, aval.sharding.spec.update(partitions=spec)))

    return _cast_operands(leaves, common_spec, reshard)


def _cast_operands(
    leaves: Sequence[Sequence[Array]],
    target: Callable[[Array, Sequence[Array]], Any],
    cast: Callable[[Array, Any], Array],
) -> list[Sequence[Array]]:
    """Casts each operand once for each target, so that what leaves share stays shared."""
    done: dict[Any, Array] = {}

    def once(x: Array, to: Any) -> Array:
        if (id(x), to) not in done:
            done[id(x), to] = cast(x, to)
        return done[id(x), to]

    return [[once(x, target(x, leaf)) for x in leaf] for leaf in leaves]


def map_shards(function: Callable[..., Any], mesh: Any, args: Any, results: Sequence[Aval]) -> Any:
    """`function(args)` on each device's shards, giving results of the types `results`."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            function,
            in_specs=(jax.tree.map(lambda x: jax.typeof(x).sharding.spec, args),),
            out_specs=[aval.sharding.spec for aval in results],
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(args)
