"""The kernel on `mma.sync`, whose warps each fetch, decode and multiply."""
