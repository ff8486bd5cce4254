"""A result as DICOM objects in the study of its scan. All of them identify the patient."""
