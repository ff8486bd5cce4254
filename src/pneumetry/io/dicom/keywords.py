"""The keywords of the DICOM attributes that are read from every file. All others are skipped."""

#: Attributes whose values identify a phase, a time point or a patient coordinate system.
PHASE_KEYWORDS = (
    "TemporalPositionIdentifier", "TemporalPositionIndex", "TemporalPositionTimeOffset",
    "NominalPercentageOfCardiacPhase", "NominalCardiacTriggerDelayTime", "CardiacCyclePosition",
    "NominalCardiacTriggerTimePriorToRPeak", "NominalPercentageOfRespiratoryPhase",
    "NominalRespiratoryTriggerDelayTime", "RespiratoryCyclePosition", "TriggerTime", "PhaseNumber",
    "ContrastBolusAgentPhase", "MonoenergeticEnergyEquivalent", "FrameOfReferenceUID",
)  # fmt: skip

#: Attributes that differ between passes or reconstructions, but may also vary within one.
PASS_KEYWORDS = (
    "SeriesNumber", "ConvolutionKernel", "FrameAcquisitionNumber", "AcquisitionNumber", "StackID",
    "SeriesInstanceUID", "FrameType", "ImageType", "SliceThickness", "KVP", "ContrastBolusAgent",
    "EchoNumbers", "ContrastBolusAgentAdministered", "PatientPosition", "AcquisitionDate",
    "SeriesDescription", "ImageComments", "ScanOptions",
)  # fmt: skip

HEADER_KEYWORDS = (
    *PHASE_KEYWORDS,
    *PASS_KEYWORDS,
    # Identity
    "SpecificCharacterSet", "SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "StudyDate",
    "PatientName", "PatientID", "PatientBirthDate", "AccessionNumber", "SeriesDate", "StudyTime",
    "InstanceNumber",
    # Acquisition
    "Modality", "DerivationDescription", "ContrastBolusAgentSequence", "ContrastBolusVolume",
    "AcquisitionTime", "AcquisitionDateTime", "ContentTime",
    # Geometry
    "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns",
    "NumberOfFrames", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence",
    # Pixel encoding
    "SamplesPerPixel", "PhotometricInterpretation", "BitsAllocated", "BitsStored",
    "PixelRepresentation", "PixelPaddingValue", "RescaleIntercept", "RescaleSlope", "RescaleType",
    "ModalityLUTSequence", "LossyImageCompression",
)  # fmt: skip

#: The functional groups of a multi-frame file in which a frame's attributes are looked up.
FUNCTIONAL_GROUP_KEYWORDS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "CardiacSynchronizationSequence",
    "RespiratorySynchronizationSequence",
    "TemporalPositionSequence",
    "ContrastBolusUsageSequence",
    "CTXRayDetailsSequence",
    "SegmentIdentificationSequence",
    "MultienergyCTCharacteristicsSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
    "UnassignedSharedConvertedAttributesSequence",
)
