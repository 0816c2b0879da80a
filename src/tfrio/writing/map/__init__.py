"""`write_map`: records made by the user's function, on a pool of workers."""
