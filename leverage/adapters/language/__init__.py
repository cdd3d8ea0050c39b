"""Hugging Face causal language models with LoRA: losses, gradients, scores and unlearning."""

from leverage.adapters.language.model import LanguageModel, from_language_model
from leverage.adapters.language.scores import Scores

__all__ = ["LanguageModel", "Scores", "from_language_model"]
