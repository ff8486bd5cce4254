"""Time the Python functions in a warm process: python python_api.py SCAN OUTPUT_DIRECTORY"""

import statistics
import sys
import timeit

import pneumetry

scan_path, output_directory = sys.argv[1:]
result = pneumetry.analyze(scan_path)
hu, affine = result.image.hu, result.image.grid.affine
for title, function in {
    "analyze(path)": lambda: pneumetry.analyze(scan_path),
    "analyze(Scan)": lambda: pneumetry.analyze(pneumetry.Scan(hu, affine)),
    "save": lambda: result.save(output_directory),
    "load_result": lambda: pneumetry.load_result(output_directory),
}.items():
    print(f"  {title:28}{statistics.median(timeit.repeat(function, number=1, repeat=3)):7.2f} s")
