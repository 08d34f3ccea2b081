"""Adapters for other projects' trainers."""
