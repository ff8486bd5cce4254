"""Statistics on plain arrays: intervals, tests, ROC analysis and agreement coefficients."""
