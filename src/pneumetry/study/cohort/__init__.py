"""`pneumetry cohort`: statistics and figures for the groups, visits and outcomes of a study."""
