"""A receiving node and an archive, both in the test's process."""

import threading
from contextlib import closing, contextmanager
from functools import cached_property

import pytest
from file_helpers import IDENTIFYING_VALUES, write_dicom_datasets
from pacs_helpers import LOCAL_NODE, LOOPBACK_HOST, FakeArchive, make_chest_series

from pneumetry import analyze
from pneumetry.pacs.analysis_worker import analyze_received_series
from pneumetry.pacs.listener import ListenerConfig
from pneumetry.pacs.node import ReceiverConfig, ReceiverNode
from pneumetry.pacs.peers import AllowedCaller
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.study.batch.case_runner import BatchSettings


class NodeHarness:
    """Starts successive nodes on one study, and records their messages and analyses."""

    def __init__(self, study_directory):
        self.study_directory = study_directory
        self.messages = []
        self.analysis_count = 0

    @cached_property
    def settings(self):
        pipeline = Pipeline(PipelineOptions())
        return BatchSettings.from_pipeline(
            self.study_directory, pipeline, False, frozenset({"dicom"})
        )

    @property
    def received_files(self):
        return list(self.study_directory.glob("private/received/*/*/*.dcm"))

    def count_messages(self, text):
        return sum(text in message for message in self.messages)

    @contextmanager
    def run_listener(self, *, allowed_callers=(), local_node=LOCAL_NODE):
        """Run a node that stores objects but analyzes nothing, and yield its port."""
        with self._create_node(None, allowed_callers, local_node).start_services() as port:
            yield port

    @contextmanager
    def run_node(self, archive=None, *, analyze_series=None):
        """Run a complete node, which by default analyzes in this process, and yield its port."""
        node = self._create_node(archive, (), LOCAL_NODE)
        analysis_thread = threading.Thread(
            target=node.process_pending_series, args=(analyze_series or self._analyze_series,)
        )
        with node.start_services() as port:
            analysis_thread.start()
            try:
                yield port
            finally:
                node.stop_event.set()
                analysis_thread.join()

    def _create_node(self, archive, allowed_callers, local_node):
        callers = tuple(map(AllowedCaller.from_string, allowed_callers))
        config = ReceiverConfig(
            self.study_directory,
            local_node,
            ListenerConfig(LOOPBACK_HOST, 0, callers),
            archive,
            idle_timeout_s=0.05,
            initial_retry_delay_s=0,
        )
        return ReceiverNode(config, self.messages.append)

    def _analyze_series(self, series, _stop_event):
        self.analysis_count += 1
        return analyze_received_series(self.settings, series)


@pytest.fixture
def harness(tmp_path):
    """A `NodeHarness`, whose messages are checked for patient identifiers after the test."""
    harness = NodeHarness(tmp_path / "study")
    yield harness
    assert not any(value in "".join(harness.messages) for value in IDENTIFYING_VALUES)


@pytest.fixture
def archive():
    with closing(FakeArchive()) as archive:
        yield archive


@pytest.fixture
def result_directory(phantom, tmp_path):
    """The stored result of `make_chest_series`, without exports."""
    source = write_dicom_datasets(tmp_path / "in", make_chest_series(phantom))
    return analyze(source).save(tmp_path / "result")
