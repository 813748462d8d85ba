"""The target for NVIDIA's GPUs, and what the kernels of leaves share with it.

`target` has the limits, and `prices` the estimates of time. The last passes on a loop's program are
`clusters`, `shared_memory`, `unroll_while` and `prefetch`, and `renderer` then writes it as CUDA.

For any kernel, `expressions` and `scalars` write arithmetic and numbers in C++, and `records` the
structs in its argument. `compiler` runs `nvrtc` in the background, and `launch` emits the call.
`nvrtc_library` finds that compiler, and `disk_cache` keeps what it makes.
"""
