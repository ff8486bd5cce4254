"""Reading of DICOM: files are parsed into frames, grouped into stacks and assembled into a scan."""
