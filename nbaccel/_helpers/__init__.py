"""Small functions and constants that scripts import from `accelerate.utils`."""
