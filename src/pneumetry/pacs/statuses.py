"""DIMSE status codes, from DICOM PS3.7 annex C and the service classes of PS3.4."""

STATUS_SUCCESS = 0x0000
STATUS_WARNING = 0x0001
STATUS_DUPLICATE_INSTANCE = 0x0111
STATUS_NOT_AUTHORIZED = 0x0124
STATUS_OUT_OF_RESOURCES = 0xA700
STATUS_UNKNOWN_MOVE_DESTINATION = 0xA801
#: A C-GET or C-MOVE has completed, and a sub-operation had a failure or a warning.
STATUS_SUBOPERATION_WARNING = 0xB000
STATUS_CANNOT_UNDERSTAND = 0xC000
#: The warnings that a service class defines.
SERVICE_WARNING_STATUSES = range(0xB000, 0xC000)
#: More responses follow.
PENDING_STATUSES = (0xFF00, 0xFF01)
