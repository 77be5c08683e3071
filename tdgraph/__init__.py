"""Batches of graphs."""
