"""Where each rank's time goes: measured in the rank, and explained in the kernel."""
