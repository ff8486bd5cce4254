"""Reading and validation of scans, masks and tables, and writing of NIfTI and CSV files."""
