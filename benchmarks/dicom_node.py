"""Time the DICOM node on the loopback interface.

python benchmarks/dicom_node.py [DICOM_DIRECTORY] [--series N]

Without a directory, the scan is the phantom at 250 slices of 512 x 512. DCMTK acts as the scanners
and the archive.

Targets: for 250 slices, the results reach the archive within 5 s of the end of the quiet period;
50 series from four concurrent senders all arrive, with constant memory.
"""

import argparse
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pydicom
from pydicom.uid import generate_uid

HOST = "127.0.0.1"
QUIET_PERIOD_S = 2
SENDER_COUNT = 4
# The path is explicit because pynetdicom installs programs of the same names.
STORESCU, STORESCP = (shutil.which(name, path="/usr/bin") for name in ("storescu", "storescp"))


def serve_archive(server):
    """Hand each connection to storescp, which cannot itself bind to a single address."""
    while True:
        with server.accept()[0] as connection:
            command = [STORESCP, "--inetd", "--ignore", "--promiscuous"]
            subprocess.run(command, stdin=connection, stdout=connection, cwd=tempfile.gettempdir())


def copy_as_new_patient(paths, directory, patient_number):
    """Write the images in `paths` to `directory` with a new patient ID and new UIDs."""
    directory.mkdir()
    study_uid, series_uid = generate_uid(), generate_uid()
    for index, path in enumerate(paths):
        dataset = pydicom.dcmread(path)
        dataset.PatientID = str(patient_number)
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = study_uid, series_uid
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        dataset.save_as(directory / f"{index}.dcm")
    return directory


class NodeProcess:
    """A running `pneumetry receive`."""

    def __init__(self, study_directory, archive_port=None):
        self.has_archive = bool(archive_port)
        arguments = ["-o", study_directory, "--port", "0", "--quiet-seconds", str(QUIET_PERIOD_S)]
        if self.has_archive:
            arguments += ["--send", f"ARCHIVE@{HOST}:{archive_port}"]
        command = [sys.executable, "-m", "pneumetry", "receive", *arguments]
        self.process = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
        self.port = self.wait_for_line("Listening").split("port ")[1].split(".")[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def wait_for_line(self, expected_text):
        for line in self.process.stderr:
            if expected_text in line:
                return line
            if "measured" not in line:
                print(f"  {line}", end="")
        sys.exit("The node has exited.")

    def send_series(self, directory):
        subprocess.run([STORESCU, "-xs", "+sd", HOST, self.port, directory], check=True)

    def measure_usage(self):
        """Return the CPU seconds so far and the resident megabytes, over all its processes."""
        processes = [self.process, *self.process.children()]
        cpu_s = sum(sum(process.cpu_times()[:2]) for process in processes)
        return cpu_s, sum(process.memory_info().rss for process in processes) / 2**20


def report_latency(node, paths, work_directory):
    for run_index in range(3):
        directory = copy_as_new_patient(paths, work_directory / f"full-{run_index}", run_index)
        start_s = time.monotonic()
        node.send_series(directory)
        sent_s, (start_cpu_s, _) = time.monotonic(), node.measure_usage()
        node.wait_for_line("measured")
        latencies = f"measured in {time.monotonic() - sent_s - QUIET_PERIOD_S:.2f} s"
        if node.has_archive:
            node.wait_for_line("sent to")
            latencies += f" and returned in {time.monotonic() - sent_s - QUIET_PERIOD_S:.1f} s"
        print(
            f"{len(paths)} slices: received in {sent_s - start_s:.1f} s; after the quiet period, "
            f"{latencies} ({node.measure_usage()[0] - start_cpu_s:.1f} CPU s)",
            flush=True,
        )
        shutil.rmtree(directory)


def report_throughput(node, paths, work_directory, series_count):
    directories = [
        copy_as_new_patient(paths, work_directory / f"sparse-{index}", 100 + index)
        for index in range(series_count)
    ]
    start_s, megabytes = time.monotonic(), []
    with ThreadPoolExecutor(SENDER_COUNT) as executor:
        transfers = executor.map(node.send_series, directories)
        for _ in directories:
            node.wait_for_line("sent to")
            megabytes.append(node.measure_usage()[1])
        list(transfers)
    chunk_size = max(series_count // 5, 1)
    peaks = (
        max(megabytes[start : start + chunk_size]) for start in range(0, series_count, chunk_size)
    )
    print(
        f"{series_count} series of {len(paths)} slices from {SENDER_COUNT} senders: all returned "
        f"in {time.monotonic() - start_s:.0f} s. Peak MB in each fifth:",
        *(f"{peak:.0f}" for peak in peaks),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path)
    parser.add_argument("--series", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, socket.create_server((HOST, 0)) as server:
        work_directory, scan_directory = Path(name), options.scan or Path(name, "phantom.dicom")
        threading.Thread(target=serve_archive, args=(server,), daemon=True).start()
        if not options.scan:
            script = Path(__file__).parent / "speed/make_input.py"
            subprocess.run([sys.executable, script, "", scan_directory, "250", "512"], check=True)
        paths = sorted(
            filter(pydicom.misc.is_dicom, scan_directory.iterdir()),
            key=lambda path: pydicom.dcmread(path, stop_before_pixels=True).InstanceNumber,
        )
        with NodeProcess(work_directory / "local-study") as node:
            report_latency(node, paths, work_directory)
        with NodeProcess(work_directory / "study", server.getsockname()[1]) as node:
            report_latency(node, paths, work_directory)
            if options.series:
                report_throughput(node, paths[::12], work_directory, options.series)


if __name__ == "__main__":
    main()
