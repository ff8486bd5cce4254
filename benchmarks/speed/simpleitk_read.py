"""Print the seconds that SimpleITK takes to read a DICOM directory, once it has been imported."""

import sys
import time

import SimpleITK

start_s, reader = time.perf_counter(), SimpleITK.ImageSeriesReader()
reader.SetFileNames(reader.GetGDCMSeriesFileNames(sys.argv[1]))
reader.Execute()
print(time.perf_counter() - start_s)
