"""The storage SCP: accepting associations from allowed callers, and negotiating their contexts."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pynetdicom import AllStoragePresentationContexts, build_context, evt
from pynetdicom.presentation import PresentationContext
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from pneumetry.errors import InputError
from pneumetry.io.dicom.pixels import POSSIBLY_LOSSY_SYNTAXES, STREAMED_SYNTAXES
from pneumetry.pacs.peers import (
    NETWORK_TIMEOUT_S,
    AllowedCaller,
    LocalNode,
    is_loopback,
    limit_connection_resources,
)

MAX_ASSOCIATIONS = 16
#: It exceeds `MAX_ASSOCIATIONS`, so that excess callers get a transient rejection and call again.
_MAX_CONNECTIONS = 4 * MAX_ASSOCIATIONS
_SHUTDOWN_POLL_INTERVAL_S = 0.1
_IPV4_MAPPED_PREFIX = "::ffff:"
#: The A-ASSOCIATE-RJ result, source and reason: permanent, service user, unknown calling AE title.
_UNKNOWN_CALLER_REJECTION = (1, 1, 3)
_SUPPORTED_SOP_CLASSES = {
    Verification,
    *(context.abstract_syntax for context in AllStoragePresentationContexts),
}


@dataclass(frozen=True)
class ListenerConfig:
    """The address and port to listen on, and the nodes that may call."""

    address: str
    #: 0 selects a free port.
    port: int
    #: If it is empty, any caller is accepted, and `address` must be a loopback address.
    allowed_callers: tuple[AllowedCaller, ...] = ()

    def __post_init__(self) -> None:
        if not (self.allowed_callers or is_loopback(self.address)):
            raise InputError(
                f"{self.address} is not a loopback address, so any host on the network could call. "
                "Name each allowed caller with `allow=`, as TITLE@HOST.",
                code="allowed_callers_required",
            )

    def is_caller_allowed(self, address: str, ae_title: str | None = None) -> bool:
        """Return whether `address` may call as `ae_title` or, if that is `None`, as any title."""
        address = address.removeprefix(_IPV4_MAPPED_PREFIX)
        return not self.allowed_callers or any(
            address in caller.addresses
            and (ae_title is None or caller.ae_title in (None, ae_title))
            for caller in self.allowed_callers
        )


@contextmanager
def open_listener(
    local_node: LocalNode,
    config: ListenerConfig,
    on_store: Callable[[evt.Event], int],
    on_progress: Callable[[str], None],
) -> Iterator[int]:
    """Serve C-ECHO and C-STORE in background threads during the `with` block, and yield the port.

    `on_store` handles each C-STORE and returns its status. `on_progress` is called for each
    rejected caller.
    """
    entity = local_node.create_application_entity()
    entity.maximum_associations = MAX_ASSOCIATIONS
    ssl_context = local_node.tls.create_ssl_context(server_side=True)

    class Server(ThreadedAssociationServer):
        """Checks each caller's address, and performs the TLS handshake in the caller's thread."""

        daemon_threads = True
        request_queue_size = _MAX_CONNECTIONS

        def verify_request(self, request: Any, client_address: Any) -> bool:
            address = client_address[0]
            if not config.is_caller_allowed(address):
                on_progress(f"Rejected a connection from {address}, which `allow=` does not name.")
                return False
            return len(self.active_associations) < _MAX_CONNECTIONS

        def finish_request(self, request: Any, client_address: Any) -> None:
            # pynetdicom would do this in its accepting thread, which a silent caller would block.
            if ssl_context:
                request.settimeout(NETWORK_TIMEOUT_S)
                try:
                    request = ssl_context.wrap_socket(request, server_side=True)
                except OSError:
                    address = client_address[0]
                    on_progress(f"Rejected a connection from {address}: its TLS handshake failed.")
                    return
            super().finish_request(request, client_address)

    handlers: list[Any] = [
        (evt.EVT_CONN_OPEN, limit_connection_resources),
        (evt.EVT_REQUESTED, _handle_association_request, [config, on_progress]),
        (evt.EVT_C_STORE, on_store),
    ]
    try:
        server = entity.make_server(
            (config.address, config.port),
            contexts=[build_context(Verification)],
            evt_handlers=handlers,
            server_class=Server,
        )
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {config.address}, port {config.port} "
            f"({_describe_bind_error(error)}). Check `listen=`, or choose another `port=`.",
            code="listen_failed",
        ) from None
    threading.Thread(
        target=server.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_S,), daemon=True
    ).start()
    try:
        yield int(server.server_address[1])
    finally:
        socketserver.BaseServer.shutdown(server)
        server.server_close()
        for association in server.active_associations:
            association.abort()


def _handle_association_request(
    event: evt.Event, config: ListenerConfig, on_progress: Callable[[str], None]
) -> None:
    """Select the presentation contexts for an allowed caller, and reject any other."""
    association = event.assoc
    requestor: Any = association.requestor
    if config.is_caller_allowed(requestor.address, requestor.primitive.calling_ae_title.strip()):
        association.acceptor.supported_contexts = _select_contexts(requestor.requested_contexts)
    else:
        on_progress(
            f"Rejected an association from {requestor.address}, whose AE title `allow=` does not "
            "name."
        )
        association.acse.send_reject(*_UNKNOWN_CALLER_REJECTION)
        association.kill()


def _select_contexts(proposed_contexts: list[PresentationContext]) -> list[PresentationContext]:
    """Return a context for each supported SOP class, with its readable syntaxes, lossy last."""
    syntaxes_by_sop_class: dict[str, list[str]] = {}
    for context in proposed_contexts:
        if context.abstract_syntax in _SUPPORTED_SOP_CLASSES:
            syntaxes = syntaxes_by_sop_class.setdefault(str(context.abstract_syntax), [])
            syntaxes += (
                syntax for syntax in context.transfer_syntax if syntax in STREAMED_SYNTAXES
            )
    contexts = [
        build_context(sop_class, sorted(syntaxes, key=POSSIBLY_LOSSY_SYNTAXES.__contains__))
        for sop_class, syntaxes in syntaxes_by_sop_class.items()
        if syntaxes
    ]
    return contexts or [build_context(Verification)]


def _describe_bind_error(error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return "unknown host"
    return getattr(error, "strerror", None) or "invalid address or port"
