"""How ranks and machines find each other: stores, addresses and the roll call."""
