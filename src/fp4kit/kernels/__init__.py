"""Kernels and their launchers, on raw tensors. `problem`, `cpu` and the fragment configs need no Triton."""
