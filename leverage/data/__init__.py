"""Checked input, row ids, and training rows read in blocks."""
