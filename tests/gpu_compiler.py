"""XLA's own GPU compiler, for H100s that need not be there, and what its output holds."""

import collections
import functools
import re

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from meshes import collectives

_H100 = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    threads_per_warp=32,
    threads_per_block_limit=1024,
    threads_per_core_limit=2048,
    registers_per_block_limit=2**16,
    registers_per_core_limit=2**16,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_core=228 << 10,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=2**16 - 1,
    block_dim_limit_z=2**16 - 1,
    l2_cache_size=50 << 20,
    device_memory_size=79 << 30,
    memory_bandwidth=3352 * 10**9,
    cuda_compute_capability="{ major: 9 }",
)
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_LAUNCH |= {"while", "conditional", "call", "after-all", "add-dependency"}


@functools.cache
def h100s(count):
    facts = " ".join(f"{name}: {value}" for name, value in _H100.items())
    card = f'gpu_device_info {{ {facts} }} platform_name: "CUDA" device_description_str: "H100"'
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=card, topology=f"1x1x{count}"
    ).devices


def h100_mesh(kind):
    return Mesh(np.array(h100s(8)), ("data",), axis_types=(kind,))


def placed(tree, mesh=None, spec_of=lambda _: PartitionSpec()):
    """The types of a tree's arrays, on one H100 or on a mesh of them."""

    def place(x):
        one = jax.sharding.SingleDeviceSharding(h100s(1)[0])
        sharding = one if mesh is None else NamedSharding(mesh, spec_of(x))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, tree)


class Optimised:
    """A compiled program. A loop's body counts once, and so does each of our calls."""

    def __init__(self, jitted, *args):
        compiled = jitted.lower(*args).compile()
        self.text = compiled.as_text()
        self.temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        self.collectives = collectives(compiled)

        fused = set(re.findall(r"(?: fusion\(.* calls|to_apply)=(%[\w.-]+)", self.text))
        bodies = re.findall(r"^(?:ENTRY )?(%[\w.-]+) .*{\n((?:  .*\n)*)", self.text, re.MULTILINE)
        instruction = r"(%[\w.-]+ = .*?) ([a-z][\w-]*)\((.*)"
        launched = [
            (result, opcode, rest)
            for computation, body in bodies
            if computation not in fused
            for result, opcode, rest in re.findall(instruction, body)
            if opcode not in _NO_LAUNCH and not opcode.endswith("-done")
            if not (opcode == "copy" and "[0]" in result)  # XLA's graphs skip one of no bytes.
        ]
        self.launches = len(launched)
        copies = [result for result, opcode, _ in launched if "copy" in result or opcode == "copy"]
        self.copies = len(copies)
        self.array_copies = sum("[]" not in result for result in copies)
        # A call that XLA has wrapped in a fusion is not among these.
        self.kernels = collections.Counter(
            found[1] for *_, rest in launched if (found := re.search(r'"jax_cwise_(\w+)_v\d', rest))
        )
