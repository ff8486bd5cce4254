"""Reading of NIfTI, NRRD and MHA files, for both scans and masks, and writing of NIfTI."""
