"""The CuTe DSL kernels. They take addresses and integers, and know nothing of torch.

A `@cute.jit` function is inlined into its caller, so only the entry points mark a `Constexpr`.
"""
