"""Losses and models: what gives outputs, Jacobian products and a curvature."""
