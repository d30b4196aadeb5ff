"""The CPU's fast kernels: Numba for the loops, and LLVM's vector instructions inside them.

They read the portable layout in place. `units`, `settings` and `teams` import without Numba.
"""
