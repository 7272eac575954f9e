"""TPU cores, through torch_xla."""
