import pytest
import torch
from assertions import assert_input_error
from safetensors.torch import load_file, save_file

from pneumetry.segmentation.model import load_model
from pneumetry.training.lesions.ensemble import ENSEMBLE_PRESETS, build_ensemble_specs
from pneumetry.training.networks.attention_unet import AttentionResidualUNet
from pneumetry.training.networks.compact_unet import ChestUNet, CompactUNet, LobeUNet
from pneumetry.training.networks.cyclegan import PatchDiscriminator, build_generator
from pneumetry.training.networks.fpn import FeaturePyramidNetwork, ResNet34Encoder
from pneumetry.training.twin.presets import TWIN_PRESETS


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def build_slice_network(spec):
    return CompactUNet(spec.channel_count, spec.widths)


@pytest.mark.parametrize(
    ("method", "name", "build_network"),
    [
        ("unet", "chest", ChestUNet),
        ("unet", "lungs", build_slice_network),
        ("unet", "lesions", build_slice_network),
        ("lobes", "lobes", LobeUNet),
    ],
)
def test_network_loads_its_bundled_weights(method, name, build_network):
    model = load_model(None, method)
    network = build_network(model.manifest.networks[name])
    network.load_state_dict(load_file(model.folder / f"{name}.safetensors"), strict=True)


def test_ensemble_paper_preset_matches_published_networks():
    specs = build_ensemble_specs(ENSEMBLE_PRESETS["paper"], ["attention", "fpn"])
    assert specs["member-1"].window_hu == (-1024, 600)
    assert specs["member-1"].clahe is True
    with torch.device("meta"):
        member = AttentionResidualUNet(specs["member-1"])
        pattern_network = FeaturePyramidNetwork(specs["patterns"])
        assert member(torch.zeros(2, 3, 384, 384)).shape == (2, 2, 384, 384)
    assert count_parameters(pattern_network) == pytest.approx(23_915_590, rel=0.002)


def test_twin_paper_preset_matches_published_cyclegan():
    preset = TWIN_PRESETS["paper"]
    assert (preset.batch_size, preset.rate, preset.steps) == (1, 0.0005, 40_000)
    assert (preset.spec.size_px, preset.spec.window_hu) == (256, (-1150, 350))
    with torch.device("meta"):
        generator = build_generator(preset.spec, adds_lesions=False)
        discriminator = PatchDiscriminator(preset.spec)
        assert discriminator(torch.zeros(1, 1, 256, 256)).shape == (1, 1, 30, 30)
    # The counts of Zhu et al., less the parameters of two colour channels.
    assert count_parameters(generator) == 11_378_179 - 4 * 64 * 49 - 2
    assert count_parameters(discriminator) == 2_764_737 - 2 * 64 * 16


def test_load_imagenet_weights_rejects_other_networks(tmp_path):
    weights_path = tmp_path / "weights.safetensors"
    save_file({"conv1.weight": torch.zeros(64, 3, 7, 7)}, weights_path)
    with assert_input_error("invalid_imagenet_weights"):
        ResNet34Encoder(in_channels=3).load_imagenet_weights(weights_path)
