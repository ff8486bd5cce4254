"""The identities of DICOM nodes, TLS, and opening associations with bounded resources."""

import ipaddress
import logging
import re
import socket
import ssl
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pynetdicom import AE, _config, evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from pneumetry.errors import InputError
from pneumetry.version import __version__

#: The most that a peer may send between two DIMSE messages of this node: a command and its object.
MAX_OBJECT_BYTES = 2**30
#: The PDU size that this node announces. It tolerates twice as much.
MAX_PDU_BYTES = 2**20
NETWORK_TIMEOUT_S = 60
_CONNECT_TIMEOUT_S = 10
_MAX_PORT = 65535
#: DICOM's limit for the Implementation Version Name.
_MAX_VERSION_NAME_LENGTH = 16
#: 1 to 16 printable ASCII characters, without a backslash or a leading space.
_AE_TITLE_PATTERN = r"[!-\[\]-~][ -\[\]-~]{0,15}"
_AE_TITLE_RULE = "1 to 16 printable ASCII characters, and no backslash"
#: An IPv6 address in brackets, or a host name or IPv4 address.
_HOST_PATTERN = r"\[[\w:.%]+\]|[\w.-]+"
_CALLER_PATTERN = rf"(?P<ae_title>{_AE_TITLE_PATTERN})@(?P<host>{_HOST_PATTERN})"

# These libraries quote header values in logs and warnings, from threads that no caller can wrap.
_config.LOG_HANDLER_LEVEL = "none"
_config.LOG_REQUEST_IDENTIFIERS = False
_config.LOG_RESPONSE_IDENTIFIERS = False
warnings.filterwarnings("ignore", module="pydicom|pynetdicom")
logging.getLogger("pydicom").propagate = False
logging.getLogger("pynetdicom").propagate = False
# A file that is sent by its path is streamed without being decoded.
_config.STORE_SEND_CHUNKED_DATASET = True


class PeerError(InputError):
    """Another node is unreachable, or has refused a request."""

    code = "peer_error"


@dataclass(frozen=True)
class RemoteNode:
    """A node that this node calls."""

    ae_title: str
    host: str
    port: int

    @classmethod
    def from_string(cls, text: str, option: str) -> "RemoteNode":
        """Parse TITLE@HOST:PORT. `option` is the keyword that an `InputError` names."""
        match = re.fullmatch(rf"{_CALLER_PATTERN}:(?P<port>\d{{1,5}})", text.strip())
        if not match or not 0 < int(match["port"]) <= _MAX_PORT:
            raise InputError(
                f"`{option}=` must be TITLE@HOST:PORT, such as ARCHIVE@pacs.example:104, but is "
                f"{text!r}. A title has {_AE_TITLE_RULE}.",
                code="invalid_remote_node",
            )
        return cls(match["ae_title"].strip(), match["host"].strip("[]"), int(match["port"]))


@dataclass(frozen=True)
class AllowedCaller:
    """A node that may call this node."""

    #: `None` allows any title.
    ae_title: str | None
    #: The IP addresses of its host.
    addresses: frozenset[str]

    @classmethod
    def from_string(cls, text: str) -> "AllowedCaller":
        """Parse TITLE@HOST, and resolve the host."""
        if not (match := re.fullmatch(_CALLER_PATTERN, text.strip())):
            raise InputError(
                "`allow=` must be TITLE@HOST without a port, such as SCANNER@ct1.example, but is "
                f"{text!r}.",
                code="invalid_allowed_caller",
            )
        return cls(match["ae_title"].strip(), resolve_host_addresses(match["host"].strip("[]")))


def resolve_host_addresses(host: str) -> frozenset[str]:
    """Return the IP addresses of `host`. Raise `PeerError` if it cannot be resolved."""
    try:
        address_infos = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        raise PeerError(
            f"The host {host} cannot be resolved. Check its name.", code="unknown_host"
        ) from None
    return frozenset(str(socket_address[0]) for *_, socket_address in address_infos)


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback address, without resolving it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class TlsConfig:
    """The paths of PEM files. If any is set, every connection uses TLS 1.2 or later."""

    certificate_path: Path | None = None
    #: The certificate's private key, unless the certificate's file contains it.
    key_path: Path | None = None
    #: The certificate authority that must have signed each peer's certificate.
    ca_path: Path | None = None

    @property
    def is_enabled(self) -> bool:
        """Whether connections use TLS."""
        return bool(self.certificate_path or self.key_path or self.ca_path)

    def create_ssl_context(self, *, server_side: bool) -> ssl.SSLContext | None:
        """Return the context for a server or a client, or `None` if TLS is disabled."""
        if not self.is_enabled:
            return None
        if not self.certificate_path and (server_side or self.key_path):
            raise InputError(
                "Listening with TLS, or using `tls_key=`, requires this node's certificate. Add "
                "`tls_cert=`.",
                code="missing_tls_certificate",
            )
        purpose = ssl.Purpose.CLIENT_AUTH if server_side else ssl.Purpose.SERVER_AUTH
        try:
            context = ssl.create_default_context(purpose, cafile=self.ca_path)
            if self.certificate_path:
                # Without a password argument, OpenSSL would prompt for one.
                context.load_cert_chain(self.certificate_path, self.key_path, password="")
        except OSError:
            raise InputError(
                "A TLS file is missing or is not PEM, or the key is encrypted or does not match "
                "the certificate. Check `tls_cert=`, `tls_key=` and `tls_ca=`.",
                code="invalid_tls_file",
            ) from None
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        if self.ca_path:
            context.verify_mode = ssl.CERT_REQUIRED
        return context


@dataclass(frozen=True)
class LocalNode:
    """The AE title and the TLS files of this node, which are validated on construction."""

    ae_title: str
    tls: TlsConfig = TlsConfig()

    def __post_init__(self) -> None:
        if not re.fullmatch(_AE_TITLE_PATTERN, self.ae_title):
            raise InputError(
                f"`aet=` must have {_AE_TITLE_RULE}, but is {self.ae_title!r}.",
                code="invalid_ae_title",
            )
        self.tls.create_ssl_context(server_side=False)

    def create_application_entity(self) -> AE:
        """Return a pynetdicom application entity with this node's title, limits and timeouts."""
        entity = AE(self.ae_title)
        entity.implementation_version_name = f"PNEUMETRY_{__version__}"[:_MAX_VERSION_NAME_LENGTH]
        entity.maximum_pdu_size = MAX_PDU_BYTES
        entity.connection_timeout = _CONNECT_TIMEOUT_S
        entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = NETWORK_TIMEOUT_S
        return entity


def limit_connection_resources(event: evt.Event) -> None:
    """Handle `EVT_CONN_OPEN` by bounding the connection's time and memory. pynetdicom does not."""
    transport: Any = event.assoc.dul.socket
    connection = transport.socket
    connection.settimeout(event.assoc.network_timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    unanswered_byte_count = 0

    def reset_byte_count(_: evt.Event) -> None:
        nonlocal unanswered_byte_count
        unanswered_byte_count = 0

    def receive_bytes(size_bytes: int) -> bytearray:
        """Return `size_bytes` bytes, or fewer if the peer closes the connection."""
        nonlocal unanswered_byte_count
        unanswered_byte_count += size_bytes
        if size_bytes > 2 * MAX_PDU_BYTES or unanswered_byte_count > MAX_OBJECT_BYTES:
            raise ConnectionAbortedError
        buffer = bytearray(size_bytes)
        offset = 0
        while offset < size_bytes:
            # Delayed acknowledgement costs 40 ms for each PDU that a peer writes in several parts.
            if hasattr(socket, "TCP_QUICKACK"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            if not (received_count := connection.recv_into(memoryview(buffer)[offset:])):
                return buffer[:offset]
            offset += received_count
        return buffer

    transport.recv = receive_bytes
    event.assoc.bind(evt.EVT_DIMSE_SENT, reset_byte_count)


@contextmanager
def open_association(
    local_node: LocalNode,
    peer: RemoteNode,
    contexts: list[PresentationContext],
    *,
    roles: list[Any] | None = None,
    handlers: list[Any] | None = None,
    timeout_s: float = NETWORK_TIMEOUT_S,
) -> Iterator[Association]:
    """Yield an association with `peer`, and release it, or abort it if the `with` block raises.

    `roles` are SCP/SCU role selection items, `handlers` are pynetdicom event handlers, and
    `timeout_s` limits the wait for each response. Raise `PeerError` unless `peer` accepts at least
    one of `contexts`.
    """
    entity = local_node.create_application_entity()
    entity.dimse_timeout = entity.network_timeout = timeout_s
    ssl_context = local_node.tls.create_ssl_context(server_side=False)
    resolve_host_addresses(peer.host)  # It raises a specific error for an unknown host.
    loopback_address = "::1" if ":" in peer.host else "127.0.0.1"
    connection_events: list[evt.Event] = []
    connection_handlers = [
        (evt.EVT_CONN_OPEN, limit_connection_resources),
        (evt.EVT_CONN_OPEN, connection_events.append),
    ]
    association = entity.associate(
        peer.host,
        peer.port,
        contexts,
        peer.ae_title,
        max_pdu=MAX_PDU_BYTES,
        ext_neg=roles,
        bind_address=(loopback_address, 0) if is_loopback(peer.host) else None,
        tls_args=(ssl_context, peer.host) if ssl_context else None,
        evt_handlers=[*connection_handlers, *(handlers or ())],
    )
    if not association.is_established:
        raise _build_association_error(association, local_node, peer, bool(connection_events))
    try:
        yield association
    except BaseException:
        association.abort()
        raise
    association.release()


def _build_association_error(
    association: Association, local_node: LocalNode, peer: RemoteNode, has_connected: bool
) -> PeerError:
    """Return the error that explains why `association` was not established."""
    if association.is_rejected:
        return PeerError(
            f"{peer.ae_title} rejected the association. Check its AE title, and that it knows this "
            f"node as {local_node.ae_title} (`aet=`).",
            code="association_rejected",
        )
    if association.rejected_contexts:
        return PeerError(
            f"{peer.ae_title} supports none of the required SOP classes. Check its settings.",
            code="unsupported_sop_classes",
        )
    if has_connected:
        return PeerError(
            f"{peer.ae_title} aborted the association. Check that it allows this host, and whether "
            "it uses TLS.",
            code="association_aborted",
        )
    tls_hint = " Also check the certificates." if local_node.tls.is_enabled else ""
    return PeerError(
        f"{peer.ae_title} does not respond at {peer.host}, port {peer.port}. Check that it is "
        f"running, and its host and port.{tls_hint}",
        code="peer_unreachable",
    )
