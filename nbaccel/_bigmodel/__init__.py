"""Models larger than memory: empty init, placement, loading, offload, estimates."""
