"""Contrastive losses that give the gradient of the whole batch in any parallel layout."""

__version__ = "0.1.0"
