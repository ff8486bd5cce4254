# The viewer as a directory that runs without Python: pyinstaller packaging/viewer.spec
import sys

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

analysis = Analysis(
    ["launch.py"],
    # These are imported by name, when they are needed.
    hiddenimports=[
        "matplotlib",  # for the PDF's font
        *collect_submodules("pneumetry.io"),
        *collect_submodules("pneumetry.segmentation"),
        *collect_submodules("imagecodecs"),
        *collect_submodules("pydicom.pixels"),
    ],
    datas=[
        *collect_data_files("pneumetry", excludes=["**/*.safetensors"]),
        *collect_data_files("highdicom"),
        *copy_metadata("highdicom"),
    ],
    excludes=["dask", "distributed", "onnx", "pneumetry.training", "tkinter", "torch"],
)
program = EXE(
    PYZ(analysis.pure),
    analysis.scripts,
    exclude_binaries=True,
    name="pneumetry-viewer",
    console=sys.platform == "linux",
)
COLLECT(program, analysis.binaries, analysis.datas, name="pneumetry-viewer")
