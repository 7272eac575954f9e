"""ZeRO, through DeepSpeed."""
