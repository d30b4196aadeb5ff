"""Quantises, multiplies, checks the result and times it against the dense product."""
