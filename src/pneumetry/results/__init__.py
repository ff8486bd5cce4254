"""A result as plain data: its numbers, provenance, volumes and summary."""
