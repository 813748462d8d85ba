"""What any generated kernel needs, whatever it computes.

`scalars` writes numbers and their types in C++, and `records` the structs in a kernel's argument.
`compiler` has `nvrtc` compile in the background, and `launch` emits the custom call.
"""
