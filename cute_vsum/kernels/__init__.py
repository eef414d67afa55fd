"""The CuTe DSL kernels. They take addresses and integers, and know nothing of torch."""
