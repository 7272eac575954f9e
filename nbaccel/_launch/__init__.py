"""Import paths that users' pickles name. Nothing in the package uses them."""
