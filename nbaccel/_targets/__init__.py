"""Where else ranks can run. Each target is one file, which starts agents there and ends them."""
