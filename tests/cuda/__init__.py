"""One command for all that needs a GPU, on a host that may have no network."""
