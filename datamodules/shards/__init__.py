"""WebDataset tars with an index: writing, reading and checking them."""
