"""The kernel language: what one thread does, as operations on scalars. It belongs to no device.

`language` has the statements, `operations` what they can compute, and `builder` writes them.
`printer` shows a program, and `verifier` checks it. `dead_code`, `fma` and `branches` are the
clean-up passes, and `liveness` is the analysis that they share. `target` says what a kind of device
must provide in order to price, finish and run a program.
"""
