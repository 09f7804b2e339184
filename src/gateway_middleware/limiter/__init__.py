"""Sliding-window counters, and the stores that keep them."""
