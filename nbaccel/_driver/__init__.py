"""The kernel's side of a launch: `notebook_launcher`, the cell's output and the keyboard."""
