"""The minimiser of a linear model's cross-entropy: its objective, curvature and iteration."""
