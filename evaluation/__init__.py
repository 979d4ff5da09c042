"""Measures of a model's text against a reference."""
