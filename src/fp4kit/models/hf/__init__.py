"""Everything that needs transformers or diffusers."""
