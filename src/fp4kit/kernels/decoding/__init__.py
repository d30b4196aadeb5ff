"""What runs between a decoder's products, for one new token of each sequence.

On Hopper each kernel lets the next launch start at once, so a product fetches its weights meanwhile.
"""

from fp4kit.kernels.decoding.attention import attend
from fp4kit.kernels.decoding.router import choose, score
from fp4kit.kernels.decoding.rowwise import add_and_normalise, gate

__all__ = ["add_and_normalise", "attend", "choose", "gate", "score"]
