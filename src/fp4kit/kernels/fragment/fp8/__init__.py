"""Large MXFP4 products on the FP8 units of Hopper and Ada, through torch's `_scaled_mm`."""
