"""Everything that needs transformers."""
