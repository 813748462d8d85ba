"""Meshes of 8 CPU devices, and what a compiled program sends over them."""

import collections
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

KINDS = {
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "auto": (AxisType.Auto, AxisType.Auto),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(kind):
    return Mesh(np.reshape(jax.devices("cpu"), (4, 2)), ("a", "b"), axis_types=KINDS[kind])


def put(mesh, arrays, specs):
    return jax.device_put(arrays, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def collectives(compiled):
    names = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({names})(?:-start)?\(", compiled.as_text()))
