"""Choosing a job's files and sending them to other machines."""
