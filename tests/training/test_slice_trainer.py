import threading

import numpy as np
import pytest
import torch

from pneumetry.segmentation.runtime import SliceNetwork
from pneumetry.training.lesions.sampler import LesionPatchConfig, build_lesion_sampler
from pneumetry.training.loop import TrainingBudget
from pneumetry.training.run import TrainingConfig
from pneumetry.training.slice_trainer import SliceNetworkTrainer
from pneumetry.training.unet import UNET_HYPERPARAMETERS


@pytest.fixture
def build_trainer(training_example, tiny_spec, array_cache):
    examples = [array_cache.store_value(training_example)]
    sampler = build_lesion_sampler(examples, tiny_spec, LesionPatchConfig(size_px=48, batch_size=4))
    config = TrainingConfig(device="cpu")
    return lambda: SliceNetworkTrainer(
        "lesions", UNET_HYPERPARAMETERS, sampler, None, config, seed=0
    )


def test_resumed_training_gives_same_weights_as_uninterrupted_training(build_trainer, tmp_path):
    def run_training(checkpoint_path, stop_step=None):
        trainer = build_trainer()
        stop_event = threading.Event()

        def stop_if_due(_line):
            if trainer.progress.steps == stop_step:
                stop_event.set()

        if checkpoint_path.exists():
            trainer.load_checkpoint(checkpoint_path)
        trainer.run_training_loop(TrainingBudget(steps=6), checkpoint_path, stop_if_due, stop_event)
        return trainer

    assert run_training(tmp_path / "interrupted", stop_step=3).progress.steps == 3
    resumed_weights = run_training(tmp_path / "interrupted").network.state_dict()
    expected_weights = run_training(tmp_path / "uninterrupted").network.state_dict()
    torch.testing.assert_close(resumed_weights, expected_weights, rtol=0, atol=0)


def test_export_network_writes_quantized_onnx_that_matches_torch(
    build_trainer, training_example, tiny_spec, tmp_path
):
    trainer = build_trainer()
    budget = TrainingBudget(steps=30)
    trainer.run_training_loop(budget, tmp_path / "checkpoint", print, threading.Event())
    trainer.export_network(tmp_path)
    hu = training_example.hu[20:23, :64, :80].astype("f")
    lungs = np.ones(hu.shape, "f")
    onnx_network = SliceNetwork((tmp_path / "lesions.onnx").read_bytes(), tiny_spec)
    predicted = onnx_network.predict_probabilities(hu, 5, lungs)[:, 1]
    inputs = torch.from_numpy(tiny_spec.build_channels(hu, lungs[1]))[None]
    expected = trainer.network(inputs).sigmoid()[0].detach().numpy()
    assert np.ptp(predicted) > 0.2
    assert np.abs(predicted - expected).mean() < 0.01
