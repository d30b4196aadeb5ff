"""The vLLM plugin. vLLM builds, loads, shards and routes as it always does, and fp4kit runs the FP4 layers.

Each module imports only from those before it: `engine`, `parts`, `operators`, `linear`, `experts`,
`rotations`, `config`, `compressed_tensors`, `dialects`, `select`.
"""
