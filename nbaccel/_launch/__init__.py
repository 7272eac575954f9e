"""Starting ranks, talking to them, and explaining what went wrong in them."""
