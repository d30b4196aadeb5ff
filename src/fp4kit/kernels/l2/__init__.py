"""The L2 cache's access windows, and the part of it that is set aside for them."""
