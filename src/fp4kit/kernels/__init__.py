"""Raw tensors in and out. Only `cpu`, `card` and the `settings` modules import without Triton."""
