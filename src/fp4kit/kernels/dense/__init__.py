"""The dense 16-bit product, on TMA."""
