"""Thin adapters, one per framework. Import the one that you use."""
