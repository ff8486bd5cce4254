"""Running the steps on a scan, applying corrections, and measuring the outcome."""
