"""Where the bits sit. Each layout is an invertible map from the portable one."""

from fp4kit.layouts.base import Layout
from fp4kit.layouts.fragment import FRAGMENT
from fp4kit.layouts.portable import PORTABLE

LAYOUTS = {layout.name: layout for layout in (PORTABLE, FRAGMENT)}

__all__ = ["FRAGMENT", "LAYOUTS", "PORTABLE", "Layout"]
