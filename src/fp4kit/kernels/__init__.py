"""Raw tensors in and out. `cpu`, `card` and whatever chooses launch settings import without Triton."""
