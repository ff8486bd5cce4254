"""The files that are derived from a result: reports, tables, and the DICOM and Slicer exports."""
