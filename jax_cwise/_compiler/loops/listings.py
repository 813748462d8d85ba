"""What each pass has made, as text for the log."""

import math
from typing import Any

from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.kernel import printer as kernel_printer
from jax_cwise._compiler.kernel.language import Program
from jax_cwise._compiler.loops.boundary.ports import Boundary
from jax_cwise._compiler.loops.nest import printer as nest_printer
from jax_cwise._compiler.loops.nest.structure import Loop
from jax_cwise._compiler.loops.rows.axes import LoopAxes
from jax_cwise._compiler.loops.rows.layout import Rows


def text_of(made: Any, printer: Printer) -> str:
    match made:
        case Loop():
            return nest_printer.text_of(made, printer)
        case Boundary():
            lines = [f"hoisted: {printer.node(x)}" for x in made.hoisted]
            for word, ports in ("reads", made.operands), ("writes", made.results):
                for x, (array, view) in ports.items():
                    lines.append(f"{word} {printer.typed([x])} as {printer.name(array)}{view}")
        case LoopAxes():
            lines = [f"an axis of {x.size} is independent" for x in sorted(made.independent)]
            lines += [f"an axis of {x.size} is mixed by {y.name}" for x, y in made.mixed.items()]
        case Rows():
            lines = [f"grid {list(made.grid)}, shards {math.prod(made.shard_counts.values())}"]
            lines += [f"partial sum: {printer.name(x)} in {made.dtype_of(x)}" for x in made.summed]
        case Program():
            return kernel_printer.text_of(made)
        case _:
            return made if isinstance(made, str) else "\n".join(map(printer.node, made))
    return "\n".join(lines)
