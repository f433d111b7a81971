"""The two trainers, and the loop that they share."""
