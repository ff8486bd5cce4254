"""The arguments and options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pneumetry.cli.framework import create_path_argument, create_path_option

if TYPE_CHECKING:
    from pneumetry.pipeline.configuration import Pipeline

ScanArgument = Annotated[
    Path,
    create_path_argument("SCAN", "DICOM (directory, zip, DICOMDIR or file), NIfTI, NRRD or MHA."),
]
CaseListArgument = Annotated[Path, create_path_argument("CASES.csv", "The case list.")]
OutputDirectoryOption = Annotated[
    Path, create_path_option("DIR", "The output directory.", "-o", "--output")
]
LungModelOption = Annotated[
    Path | None,
    create_path_option("DIR", "Segment lungs with this model from `train unet`.", "--lung-model"),
]
ExportOption = Annotated[
    str, typer.Option(metavar="pdf,dicom,slicer", help="Also write these.", show_default=False)
]
SeriesOption = Annotated[
    str | None,
    typer.Option(metavar="N|UID", help="A DICOM series: its number in the listing, or its UID."),
]
WindowOption = Annotated[
    tuple[float, float] | None,
    typer.Option(metavar="LOW HIGH", help="The HU of black and white in an 8-bit volume."),
]
IdentifyOption = Annotated[
    bool, typer.Option("--identify", help="Print name, ID and date on the reports.")
]


@dataclass(frozen=True)
class PipelineArguments:
    """The options of every command that runs the pipeline."""

    method: Annotated[
        str | None,
        typer.Option(
            metavar="unet|ensemble|twin|threshold",
            help="How to segment lesions. [default: that of --model, or unet]",
        ),
    ] = None
    model: Annotated[
        Path | None, create_path_option("DIR", "A model from `pneumetry train`.", "--model")
    ] = None
    lung_model: LungModelOption = None
    lobe_model: Annotated[
        Path | None,
        create_path_option(
            "DIR", "Segment lobes with this model from `train lobes`.", "--lobe-model"
        ),
    ] = None
    preset: Annotated[
        str | None, typer.Option(metavar="covid|ards", help="The HU ranges of --method threshold.")
    ] = None
    rule: Annotated[
        str | None,
        typer.Option(metavar="learned|smoothed|paper", help="How --method twin outlines lesions."),
    ] = None
    repair_lungs: Annotated[
        bool,
        typer.Option(
            "--repair-lungs", help="Fill concavities along the chest wall with a rolling ball."
        ),
    ] = False
    repair_radius_mm: Annotated[
        float | None,
        typer.Option(
            "--repair-radius",
            metavar="MM",
            help="The ball's radius; implies --repair-lungs. [default: 50]",
        ),
    ] = None
    significant_consolidation_percent: Annotated[
        float | None,
        typer.Option(
            "--significant-consolidation",
            metavar="PERCENT",
            help="The share of lesion from which consolidation is significant. [default: 25]",
        ),
    ] = None

    def build_pipeline(self, window: tuple[float, float] | None = None) -> "Pipeline":
        """Validate the options and load the models."""
        from pneumetry.pipeline.configuration import Pipeline, PipelineOptions

        values: dict[str, Any] = {
            name: value for name, value in vars(self).items() if value is not None
        }
        models = [values.pop(name, None) for name in ("model", "lung_model", "lobe_model")]
        return Pipeline(PipelineOptions(window=window, **values), *models)
