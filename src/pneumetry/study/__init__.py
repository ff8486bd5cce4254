"""Studies of many cases: batch analysis, cohort statistics and reader agreement."""
