"""The commands that talk to a DICOM archive: `receive`, `send` and `pull`."""

import signal
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pneumetry.cli.framework import create_path_argument, create_path_option, print_progress
from pneumetry.cli.options import (
    ExportOption,
    IdentifyOption,
    OutputDirectoryOption,
    PipelineArguments,
)
from pneumetry.errors import require_extra

if TYPE_CHECKING:
    from pneumetry.pacs.peers import LocalNode

_NODE_METAVAR = "TITLE@HOST:PORT"
_DEFAULT_PORT = 11112
_LOOPBACK_ADDRESS = "127.0.0.1"
_SECONDS_PER_DAY = 86400

PortOption = Annotated[
    int, typer.Option(min=0, max=65535, metavar="N", help="The port to listen on.")
]
ListenAddressOption = Annotated[
    str, typer.Option(metavar="ADDRESS", help="The address to listen on.")
]


@dataclass(frozen=True)
class LocalNodeArguments:
    """The options that identify this DICOM node to its peers."""

    ae_title: Annotated[
        str, typer.Option("--aet", metavar="TITLE", help="This node's AE title.")
    ] = "PNEUMETRY"
    tls_cert: Annotated[
        Path | None, create_path_option("FILE.pem", "Use TLS, with this certificate.")
    ] = None
    tls_key: Annotated[
        Path | None, create_path_option("FILE.pem", "Its private key, if that is a separate file.")
    ] = None
    tls_ca: Annotated[
        Path | None,
        create_path_option("FILE.pem", "Use TLS, with peers that this authority has signed."),
    ] = None

    def build_node(self) -> "LocalNode":
        """Return the local node. Call this before importing `pneumetry.pacs`."""
        require_extra("Connecting to an archive", "pacs", "pynetdicom")
        from pneumetry.pacs.peers import LocalNode, TlsConfig

        return LocalNode(self.ae_title, TlsConfig(self.tls_cert, self.tls_key, self.tls_ca))


def run_receive(
    output_directory: OutputDirectoryOption,
    node_arguments: LocalNodeArguments,
    pipeline_arguments: PipelineArguments,
    port: PortOption = _DEFAULT_PORT,
    listen: ListenAddressOption = _LOOPBACK_ADDRESS,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="TITLE@HOST", help="A node that may connect. Repeat it for each."),
    ] = None,
    send: Annotated[
        str | None, typer.Option(metavar=_NODE_METAVAR, help="Send results to this archive.")
    ] = None,
    quiet_seconds: Annotated[
        float,
        typer.Option(
            min=0,
            max=_SECONDS_PER_DAY,
            metavar="N",
            help="Analyze a series once no image has arrived for this long.",
        ),
    ] = 20,
    export: ExportOption = "",
    identify: IdentifyOption = False,
) -> None:
    """Run a DICOM node that measures the chest CTs it receives, into a study."""
    local_node = node_arguments.build_node()
    from pneumetry.export.kinds import parse_export_kinds
    from pneumetry.pacs.analysis_worker import AnalysisWorker
    from pneumetry.pacs.listener import ListenerConfig
    from pneumetry.pacs.node import ReceiverConfig, ReceiverNode
    from pneumetry.pacs.peers import AllowedCaller, RemoteNode
    from pneumetry.study.batch.case_runner import BatchSettings

    listener = ListenerConfig(listen, port, tuple(map(AllowedCaller.from_string, allow or ())))
    archive = RemoteNode.from_string(send, "send") if send is not None else None
    exports = parse_export_kinds(f"{export},dicom" if archive else export)
    pipeline = pipeline_arguments.build_pipeline()
    local_node.tls.create_ssl_context(server_side=True)  # This validates the certificate files.
    study_directory = output_directory.resolve()
    config = ReceiverConfig(study_directory, local_node, listener, archive, quiet_seconds)
    node = ReceiverNode(config, print_progress)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: node.stop_event.set())
    settings = BatchSettings.from_pipeline(study_directory, pipeline, identify, exports)
    with node.start_services() as bound_port, closing(AnalysisWorker(settings)) as worker:
        print_progress(
            f"Listening as {node_arguments.ae_title} on {listen}, port {bound_port}. "
            "Ctrl-C stops it."
        )
        node.process_pending_series(worker)


def run_send(
    result_directory: Annotated[Path, create_path_argument("RESULT", "A result of a DICOM scan.")],
    to: Annotated[str, typer.Option(metavar=_NODE_METAVAR, help="The archive.")],
    node_arguments: LocalNodeArguments,
) -> None:
    """Send a result's SEG, SR, PDF and overlay images to an archive."""
    local_node = node_arguments.build_node()
    from pneumetry.pacs.peers import RemoteNode
    from pneumetry.pacs.sender import send_result

    archive = RemoteNode.from_string(to, "to")
    object_count = send_result(result_directory, local_node, archive)
    print(f"{archive.ae_title} has stored all {object_count} objects.")


def run_pull(
    query_list: Annotated[
        Path, create_path_argument("LIST.csv", "A table with `accession_number` or `patient_id`.")
    ],
    source: Annotated[str, typer.Option("--from", metavar=_NODE_METAVAR, help="The archive.")],
    output_directory: OutputDirectoryOption,
    node_arguments: LocalNodeArguments,
    move: Annotated[
        bool, typer.Option("--move", help="Use C-MOVE even if the archive offers C-GET.")
    ] = False,
    listen: ListenAddressOption = _LOOPBACK_ADDRESS,
    port: PortOption = _DEFAULT_PORT,
) -> None:
    """Fetch the CT of listed studies or patients from an archive. Repeat it to resume."""
    local_node = node_arguments.build_node()
    from pneumetry.pacs.peers import RemoteNode
    from pneumetry.pacs.retrieval import RETRIEVAL_TABLE_PATH, retrieve_studies
    from pneumetry.pacs.study_queries import read_study_queries

    archive = RemoteNode.from_string(source, "from")
    outcomes = retrieve_studies(
        read_study_queries(query_list),
        output_directory,
        local_node,
        archive,
        print_progress,
        listen_address=listen,
        listen_port=port,
        use_c_move=move,
    )
    fetched_count = sum(outcome.status == "ok" for outcome in outcomes)
    table_path = output_directory / RETRIEVAL_TABLE_PATH
    print(f"{fetched_count} of {len(outcomes)} rows are fetched. Table: {table_path}")
    if fetched_count < len(outcomes):
        sys.exit("The table says why the others are not. Repeat the command to try them again.")
