"""Where the bits sit. Each layout is an invertible map from the portable one."""

from fp4kit.layouts.base import Layout
from fp4kit.layouts.fragment import FRAGMENT
from fp4kit.layouts.tiled import AITER, BLOCKED, PORTABLE, TILED_LAYOUTS

LAYOUTS: dict[str, Layout] = {FRAGMENT.name: FRAGMENT, **TILED_LAYOUTS}

__all__ = ["AITER", "BLOCKED", "FRAGMENT", "LAYOUTS", "PORTABLE", "TILED_LAYOUTS", "Layout"]
