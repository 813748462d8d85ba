"""The target for CPUs, which compiles the kernel language with LLVM. Start at `target`.

`stages` and `functions` are its last passes, and `coefficients` has the fitted polynomials. `lanes`
decides what the SIMD lanes hold, and which values differ between them. The `renderer` writes LLVM
IR, with `instructions` for arithmetic and `accesses` for memory. `compiler` makes an object file of
that, the `linker` an image, and `runtime` registers the handler that runs it.
"""
