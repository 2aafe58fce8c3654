"""Hugging Face's files, and what a transformers model says about them."""
