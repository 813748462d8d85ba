"""Compiles LLVM IR with llvmlite, which is imported only once a loop needs it."""

import functools

from jax_cwise._compiler.llvm import linker, renderer

_TRIPLE = "x86_64-unknown-linux-gnu"


@functools.lru_cache(maxsize=64)
def compile_source(source: str, level: int) -> linker.LinkedCode:
    """Returns code for a level of the x86-64 psABI. No global setting of LLVM's is changed."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(_TRIPLE).create_target_machine(
        "x86-64" if level == 1 else f"x86-64-v{level}", reloc="pic", codemodel="small"
    )
    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        module.verify()
        # The program is vectorised and its invariants are hoisted, so few passes have work to do.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
        return linker.link(machine.emit_object(module), renderer.ENTRY)
