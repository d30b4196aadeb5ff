"""Formats, layouts and the records that every other layer passes around. Nothing here needs Triton."""
