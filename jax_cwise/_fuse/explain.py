"""A plan in words."""

import collections
import textwrap
from collections.abc import Iterable

from jax_cwise._fuse import plan
from jax_cwise._fuse.flatten import flatten
from jax_cwise._fuse.graph import Jaxpr, Node


def report(jaxpr: Jaxpr) -> str:
    lines: list[str] = []
    nested: list[str] = []
    left: dict[str, list[Node]] = collections.defaultdict(list)
    for stage in plan.make(flatten(jaxpr)):
        match stage:
            case plan.Kernel(regions):
                program = regions[0].program
                lines.append(
                    f"kernel {len(lines) + 1}: {len(regions)} leaves; "
                    f"arrays in: {len(program.arrays)}, out: {len(program.outputs)}; "
                    f"{_names(regions[0].nodes)}"
                )
            case plan.Scalars(nodes):
                left["is scalar arithmetic"] += nodes
            case plan.Xla([node], _) if node.branches:
                for number, branch in enumerate(node.branches):
                    nested += [f"cond, branch {number}:", textwrap.indent(report(branch), "  ")]
            case plan.Xla(nodes, reason):
                left[reason] += nodes
    lines = lines or ["no kernels"]
    lines += [f"not fused, as it {reason}: {_names(nodes)}" for reason, nodes in left.items()]
    return "\n".join(lines + nested)


def _names(nodes: Iterable[Node]) -> str:
    counts = collections.Counter(node.eqn.primitive.name for node in nodes)
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())
