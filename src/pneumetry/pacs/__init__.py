"""A DICOM node: receiving series, sending results, and retrieving studies from an archive.

`node` implements `pneumetry receive`, `sender` implements `send`, and `retrieval` implements
`pull`. No message of this package contains a patient's name, ID, date or UID.
"""
