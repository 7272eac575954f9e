"""What scripts import from `accelerate.utils`, and the rest of nbaccel has no use for."""
