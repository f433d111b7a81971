"""A trained editor with its gate, and the file that holds them."""
