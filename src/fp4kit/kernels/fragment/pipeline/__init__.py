"""The kernel on Hopper's wgmma, where some warps fetch through TMA and the others decode and multiply."""
