"""Decoding over a static cache, with each step replayed as a CUDA graph."""
