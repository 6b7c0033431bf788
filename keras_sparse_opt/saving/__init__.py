"""Saves and restores an optimizer: its config, and its state in a layout that says what it is."""
