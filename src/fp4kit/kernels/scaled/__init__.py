"""The product on `tl.dot_scaled`, for the FP4 units of MI355X and Blackwell. It has run on neither."""
