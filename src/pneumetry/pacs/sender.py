"""The storage SCU: sending the DICOM exports of a result to an archive."""

from collections.abc import Generator
from pathlib import Path

import pydicom
from pydicom.filereader import read_file_meta_info
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import build_context

from pneumetry.export.kinds import EXPORT_FILES
from pneumetry.pacs import statuses
from pneumetry.pacs.peers import LocalNode, PeerError, RemoteNode, open_association


def list_exported_dicom_files(result_directory: Path) -> list[Path]:
    """Return the exported DICOM files of a result, with the images of its subdirectory last."""
    dicom_directory = (result_directory / EXPORT_FILES["dicom"]).parent
    return sorted(dicom_directory.rglob("[!.]*.dcm"), key=lambda path: (len(path.parts), path))


def send_dicom_files(
    local_node: LocalNode, archive: RemoteNode, files: list[Path]
) -> Generator[tuple[Path, str], None, None]:
    """Send each file, and yield its path with the reason for its refusal, or "" if it was stored.

    Raise `PeerError` if the association cannot be established, or is aborted.
    """
    sop_classes = {path: UID(read_file_meta_info(path).MediaStorageSOPClassUID) for path in files}
    contexts = [
        build_context(sop_class, syntax)
        for sop_class in set(sop_classes.values())
        for syntax in (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
    ]
    with open_association(local_node, archive, contexts) as association:
        accepted_pairs = {
            (context.abstract_syntax, context.transfer_syntax[0])
            for context in association.accepted_contexts
        }
        for path, sop_class in sop_classes.items():
            # The exports are explicit VR. For implicit VR, pynetdicom must encode a dataset again.
            can_stream_file = (sop_class, ExplicitVRLittleEndian) in accepted_pairs
            if not can_stream_file and (sop_class, ImplicitVRLittleEndian) not in accepted_pairs:
                yield path, f"it does not support {sop_class.name}"
                continue
            status = None
            if association.is_established:
                payload = path if can_stream_file else pydicom.dcmread(path)
                status = association.send_c_store(payload).get("Status")
            if status is None:
                raise PeerError(
                    f"{archive.ae_title} aborted the transfer. Check its log.",
                    code="transfer_aborted",
                )
            yield (
                path,
                "" if _is_object_stored(status) else f"it responded with status {status:04X}",
            )


def send_result(result_directory: Path, local_node: LocalNode, archive: RemoteNode) -> int:
    """Send the DICOM exports of a stored result, and return their number.

    They are exported first if necessary. Raise `PeerError` unless the archive stores all of them.
    """
    from pneumetry.api import load_result, sync_modified_masks

    sync_modified_masks(result_directory)
    if not (result_directory / EXPORT_FILES["dicom"]).exists():
        load_result(result_directory).save(result_directory, export="dicom")
    files = list_exported_dicom_files(result_directory)
    responses = send_dicom_files(local_node, archive, files)
    if refusal_reasons := [reason for _, reason in responses if reason]:
        stored_count = len(files) - len(refusal_reasons)
        raise PeerError(
            f"{archive.ae_title} stored {stored_count} of {len(files)} objects: "
            f"{'; '.join(dict.fromkeys(refusal_reasons))}. Check its settings, and send again.",
            code="objects_refused",
        )
    return len(files)


def _is_object_stored(status: int) -> bool:
    """Return whether a C-STORE status means success, a warning or a duplicate."""
    return status in statuses.SERVICE_WARNING_STATUSES or status in (
        statuses.STATUS_SUCCESS,
        statuses.STATUS_WARNING,
        statuses.STATUS_DUPLICATE_INSTANCE,
    )
