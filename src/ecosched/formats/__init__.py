"""Numbers, times and tables as people write them."""
