"""What is stored on disk: results, edits, readings and studies, and their migrations."""
