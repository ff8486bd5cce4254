"""Analysis of many scans as the cases of one study directory.

`runner` orchestrates a batch: `discovery` and `jobs` list the scans, `matching` assigns each to a
case, `workers` or `cluster` execute `case_runner` on the stale ones, `registry_updates` records
the outcomes, and `comparisons` compares consecutive visits. `single_scan` adds one scan, for the
DICOM node.
"""
