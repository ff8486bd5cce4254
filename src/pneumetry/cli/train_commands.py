"""The `train` commands, and `synthesize`, which generates training cases.

Each command validates its arguments before it imports torch, which takes seconds.
"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pneumetry.cli.framework import create_path_argument, create_path_option, print_progress
from pneumetry.cli.options import (
    CaseListArgument,
    LungModelOption,
    OutputDirectoryOption,
    PipelineArguments,
    ScanArgument,
    SeriesOption,
    WindowOption,
)
from pneumetry.errors import require_extra

if TYPE_CHECKING:
    from pneumetry.io.case_list import CaseListEntry
    from pneumetry.segmentation.model import Model
    from pneumetry.training.run import TrainingConfig


class Device(StrEnum):
    """The values of `--device`."""

    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class TrainingPreset(StrEnum):
    """The values of `--preset`."""

    COMPACT = "compact"
    PAPER = "paper"


class BlockCount(StrEnum):
    """The values of `--blocks`."""

    SIX = "6"
    NINE = "9"
    EIGHTEEN = "18"


TrainingPresetOption = Annotated[TrainingPreset, typer.Option(help="The paper's size needs a GPU.")]


@dataclass(frozen=True)
class TrainingArguments:
    """The options of every `train` command."""

    output_directory: OutputDirectoryOption
    minutes: Annotated[
        float | None,
        typer.Option(
            min=0.001, help="How long to train. [default: 30, or for the twin, the preset's steps]"
        ),
    ] = None
    steps: Annotated[
        int | None, typer.Option(min=1, help="Train this many steps instead, on any machine.")
    ] = None
    hold_out: Annotated[
        str | None,
        typer.Option(
            metavar="FOLD|none",
            help="The cases to validate on. [default: the first fold, or every fifth patient]",
        ),
    ] = None
    lung_model: LungModelOption = None
    seed: Annotated[int, typer.Option(min=0, help="Seeds the weights and the samples.")] = 0
    device: Annotated[Device, typer.Option(help="Where to train.")] = Device.AUTO

    def __post_init__(self) -> None:
        require_extra("Training", "train", "torch", "onnx", "safetensors", "huggingface_hub")

    def build_config(self, method: str, start_from: str | None = None) -> "TrainingConfig":
        """Return the configuration for training a model of `method`."""
        from pneumetry.segmentation.model import load_model
        from pneumetry.training.loop import TrainingBudget
        from pneumetry.training.run import TrainingConfig

        initial_model = load_model(start_from, method, "start_from") if start_from else None
        budget = TrainingBudget.from_options(self.minutes, self.steps)
        lung_model = self._load_lung_model()
        return TrainingConfig(
            budget, self.seed, self.hold_out, initial_model, lung_model, str(self.device)
        )

    def validate_and_report(self, held_out_cases: list["CaseListEntry"]) -> None:
        """Score the trained model on `held_out_cases`, and print the scores and its directory."""
        from pneumetry.cli.tables import print_metric_summaries
        from pneumetry.segmentation.model import Model
        from pneumetry.training.validation import validate_trained_model

        model, lung_model = Model(self.output_directory), self._load_lung_model()
        if scores := validate_trained_model(model, lung_model, held_out_cases, print_progress):
            print_metric_summaries("Held-out cases", scores)
        flag = "--lobe-model" if model.manifest.method == "lobes" else "--model"
        print(f"Model: {self.output_directory}. Use it with {flag}.")

    def _load_lung_model(self) -> "Model | None":
        from pneumetry.segmentation.model import load_model

        return load_model(self.lung_model, "unet", "lung_model") if self.lung_model else None


def run_train_unet(
    case_list: CaseListArgument,
    training: TrainingArguments,
    start_from: Annotated[
        str | None, typer.Option(metavar="bundled|DIR", help="Fine-tune this model.")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="bundled|DIR", help="Also distil from this ensemble.")
    ] = None,
    networks: Annotated[
        str | None,
        typer.Option(
            metavar="chest,lungs,lesions",
            help="Train only these. [default: those that the cases have labels for]",
        ),
    ] = None,
) -> None:
    """Train the default method."""
    from pneumetry.io.case_list import read_case_list
    from pneumetry.segmentation.model import load_model

    cases = read_case_list(case_list)
    teacher_model = load_model(teacher, "ensemble", "teacher") if teacher else None
    from pneumetry.training.unet import train_unet

    held_out_cases = train_unet(
        cases,
        training.output_directory,
        training.build_config("unet", start_from),
        print_progress,
        teacher=teacher_model,
        networks=networks.split(",") if networks else None,
    )
    training.validate_and_report(held_out_cases)


def run_train_ensemble(
    case_list: CaseListArgument,
    training: TrainingArguments,
    preset: TrainingPresetOption = TrainingPreset.COMPACT,
    members: Annotated[
        str | None,
        typer.Option(
            metavar="attention,unet,fpn",
            help="Each member's architecture. [default: five of attention]",
        ),
    ] = None,
    imagenet: Annotated[
        str | None,
        typer.Option(
            metavar="download|FILE", help="ResNet34's ImageNet weights, to initialize an FPN."
        ),
    ] = None,
    trim_percent: Annotated[
        float | None,
        typer.Option(
            "--trim", min=0, max=49, metavar="PERCENT", help="Skip this much of each end of a scan."
        ),
    ] = None,
    lesion_slices_only: Annotated[
        bool, typer.Option("--lesion-slices-only", help="Skip slices without a lesion.")
    ] = False,
    start_from: Annotated[
        str | None, typer.Option(metavar="DIR", help="Fine-tune this ensemble.")
    ] = None,
) -> None:
    """Train the supervised ensemble."""
    from pneumetry.io.case_list import read_case_list

    cases = read_case_list(case_list)
    from pneumetry.training.lesions.ensemble import DEFAULT_MEMBER_ARCHITECTURES, train_ensemble

    architectures = [name.strip() for name in members.split(",")] if members else None
    held_out_cases = train_ensemble(
        cases,
        training.output_directory,
        training.build_config("ensemble", start_from),
        print_progress,
        preset=preset,
        member_architectures=architectures or DEFAULT_MEMBER_ARCHITECTURES,
        imagenet_source=imagenet,
        trim_percent=trim_percent,
        lesion_slices_only=lesion_slices_only,
    )
    training.validate_and_report(held_out_cases)


def run_train_lobes(
    case_list: CaseListArgument,
    training: TrainingArguments,
    start_from: Annotated[
        str | None,
        typer.Option(
            metavar="bundled|DIR", help="Fine-tune this model, which labels scans without lobes."
        ),
    ] = None,
) -> None:
    """Train the lobe network, on lobe maps with or without their scans."""
    from pneumetry.io.case_list import read_case_list

    cases = read_case_list(case_list, allow_lobe_maps=True)
    from pneumetry.training.lobes.trainer import train_lobes

    config = training.build_config("lobes", start_from)
    held_out_cases = train_lobes(cases, training.output_directory, config, print_progress)
    training.validate_and_report(held_out_cases)


def run_train_twin(
    training: TrainingArguments,
    sick: Annotated[str, typer.Option(metavar="GROUP|DIR", help="Scans with pneumonia.")],
    healthy: Annotated[str, typer.Option(metavar="GROUP|DIR", help="Scans without pneumonia.")],
    case_list: Annotated[
        Path | None, create_path_argument("[CASES.csv]", "The case list that has the groups.")
    ] = None,
    preset: TrainingPresetOption = TrainingPreset.COMPACT,
    blocks: Annotated[
        BlockCount | None, typer.Option(help="Residual blocks. [default: 6 compact, 9 paper]")
    ] = None,
) -> None:
    """Train the label-free twin."""
    from pneumetry.io.case_list import read_case_list

    cases = read_case_list(case_list) if case_list else []
    from pneumetry.training.twin.presets import TWIN_PRESETS
    from pneumetry.training.twin.training import select_domain_cases, train_twin

    twin_preset = TWIN_PRESETS[preset]
    held_out_cases = train_twin(
        select_domain_cases("sick", sick, cases, print_progress),
        select_domain_cases("healthy", healthy, cases, print_progress),
        training.output_directory,
        training.build_config("twin"),
        print_progress,
        twin_preset.with_block_count(int(blocks)) if blocks else twin_preset,
    )
    training.validate_and_report(held_out_cases)


def run_synthesize(
    scan: ScanArgument,
    output_directory: OutputDirectoryOption,
    count: Annotated[int, typer.Option(min=1, help="The number of scans to generate.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the positions of the lesions.")] = 0,
    model: Annotated[
        Path | None, create_path_option("DIR", "A model from `train twin`.", "--model")
    ] = None,
    series: SeriesOption = None,
    window: WindowOption = None,
) -> None:
    """Add synthetic lesions to a healthy scan, as cases to train on."""
    from pneumetry.api import analyze_source
    from pneumetry.training.synthetic_cases import SYNTHESIS_DIRECTORY, write_synthetic_cases

    SYNTHESIS_DIRECTORY.check_writable(output_directory)
    pipeline = PipelineArguments(method="twin", model=model).build_pipeline(window)
    healthy = analyze_source(pipeline, scan, series=series, on_progress=print_progress)
    write_synthetic_cases(healthy, pipeline.model, output_directory, count, seed, print_progress)
    print(f"Case list: {output_directory / 'cases.csv'}. Its masks are model-labelled.")
