"""Measures of outputs, audits and plots."""
