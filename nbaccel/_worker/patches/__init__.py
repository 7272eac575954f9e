"""All that nbaccel changes in torch and in Python inside a rank's process."""
