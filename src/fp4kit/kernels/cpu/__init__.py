"""CPU kernels: Numba for the outer loops, and LLVM vector instructions inside them.

They read the portable layout in place. `config`, `parallel` and `torch_tiles` import without Numba.
"""
