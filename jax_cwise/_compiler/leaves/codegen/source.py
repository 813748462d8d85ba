"""The CUDA source of a call: a block finds its job, and runs the traversal of the job's variant."""

from jax_cwise._compiler.cuda import records
from jax_cwise._compiler.leaves.codegen import table, visitors
from jax_cwise._compiler.leaves.codegen.call import Call
from jax_cwise._compiler.leaves.codegen.jobs import Variant
from jax_cwise._compiler.leaves.codegen.tiling import Traversal

_SOURCE = """\
#include "generated.cuh"

namespace cwise {{

{structs}
extern "C" __global__ void __launch_bounds__({threads}, {blocks})
cwise_fused(const __grid_constant__ Words<{words}> table) {{
  const Head& head = table.From<Head>(0);
  const Entry entry = FindEntry(&table.From<Entry>({head_words}), head.entries);
  const unsigned block = blockIdx.x - entry.first_block;
  AwaitPreviousKernel(head.followed);
{cases}}}

}}  // namespace cwise
"""

_CASE = """\
  if ({condition}) {{
    {leaf}
    const Visitor{number} visitor(head, leaf);
    return {traversal};
  }}
"""


def write(call: Call, launches: table.Launches) -> str:
    threads, variants = launches.jobs.threads, launches.variants
    structs = [records.declare("Head", table.head(launches.jobs))]
    structs.append(records.declare("Entry", table.entry()))
    cases = []
    for number, (variant, record) in enumerate(variants.items()):
        twins = None if variant.twins is None else call[variant.twins]
        structs.append(records.declare(f"Record{number}", record))
        structs.append(visitors.write(number, variant, twins))
        is_last = number == len(variants) - 1
        condition = "true" if is_last else f"entry.variant == {number}"
        leaf, traversal = _leaf(number, variant), _traversal(variant, threads)
        case = _CASE.format(condition=condition, leaf=leaf, number=number, traversal=traversal)
        cases.append(case)

    # Left to aim at full occupancy, ptxas saves registers by awaiting each load in turn.
    programs = (variant.program for variant in variants)
    arrays = max(len(x.arrays) + len(x.outputs) + len(x.totals) for x in programs)
    return _SOURCE.format(
        structs="\n".join(structs),
        threads=threads,
        blocks=(512 if arrays > 4 else 1024) // threads,
        words=launches.argument_words,
        head_words=launches.head_words,
        cases="".join(cases),
    )


def _leaf(number: int, variant: Variant) -> str:
    record = f"table.From<Record{number}>(entry.record)"
    if variant.has_size:
        return f"const auto& leaf = {record};"
    return f"auto leaf = {record};\n    leaf.part_size = SizeOfParts(leaf.cols, leaf.parts);"


def _traversal(variant: Variant, threads: int) -> str:
    traversal, lanes, vectors = variant.tiling
    if traversal is Traversal.MAP:
        return f"Map(Chunk<{threads}, {lanes}, {vectors}>(leaf.size, block), visitor)"
    return f"{traversal.value}<{lanes}, {vectors}>(leaf, block, visitor)"
