"""Fast generation: the fused forward pass, its KV cache and graphs, the decode loop, and what is kept.

Nothing here knows an architecture. `models/hf` describes transformers' models in the terms of `blocks.py`.
"""
