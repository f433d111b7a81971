"""Labelled images: finding them, reading them, splitting them and degrading them."""
