"""Putting G-Eval's questions to a judge, behind an API or on the ranks."""
