"""Rows: whole, in chunks, on several devices, or in a batch."""
