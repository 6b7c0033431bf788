"""Runs updates: what a backend must offer, the engines, and the choice between them."""
