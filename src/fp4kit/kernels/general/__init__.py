"""The product in portable Triton: any layout, any scale byte, any GPU, no inline assembly."""
