"""A split of a model's rows, and how far each method ends from retraining."""
