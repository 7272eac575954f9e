"""What every rank stands on: topology, device, process groups, collectives, events."""
