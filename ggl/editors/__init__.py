"""Modules that map images to images, without a label."""
