"""Errors, files, run folders, the hub, devices, processes, the console and seeds."""
