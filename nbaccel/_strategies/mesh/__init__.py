"""Tensor, pipeline and context parallelism, each a function applied to a model before FSDP."""
