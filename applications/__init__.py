"""What users run. Each application registers itself by entry point, as a user's own could."""
