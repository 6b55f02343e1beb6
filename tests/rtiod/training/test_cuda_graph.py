"""The GPU side of `--compile`: the Triton matcher and the captured step."""

import pytest
import torch

from rtiod.data.mosaic import ObjectPool
from rtiod.models.detector import DetectionModel
from rtiod.training.device_sampler import DeviceSampler
from rtiod.training.hardware import detect_hardware
from rtiod.training.loop import Budget
from rtiod.training.matcher import solve_on_host
from rtiod.training.trainer import Trainer
from toy_training import PREPROCESSING, TOY_CONFIG, draw_squares

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(("query_count", "target_count"), [(60, 18), (6, 9), (300, 8)])
def test_solve_assignments_equals_scipy(query_count, target_count):
    from rtiod.training.assignment_kernel import solve_assignments

    torch.manual_seed(0)
    costs = torch.randn(2, 8, query_count, target_count, device="cuda")
    present = torch.rand(8, target_count, device="cuda") < torch.linspace(0, 1, 8, device="cuda")[:, None]
    assert torch.equal(solve_assignments(costs, present), solve_on_host(costs, present))


def test_cuda_graph_trains_as_well_as_eager_steps(monkeypatch):
    """The run covers the learning-rate schedule, and the second capture after the batch norms freeze."""
    monkeypatch.setattr("rtiod.training.compilation._compile_function", lambda function: function)
    hardware, losses = detect_hardware(), []
    pool = ObjectPool([draw_squares([0, 1, 2], seed) for seed in range(16)])
    for captured in (False, True):
        torch.manual_seed(0)
        model, sampler = (
            DetectionModel(TOY_CONFIG, PREPROCESSING, 3),
            DeviceSampler([pool], PREPROCESSING, hardware.device),
        )
        trainer = Trainer(model, {model: 1e-2}, sampler, hardware, 0, batch_size=16)
        if captured:
            trainer.compile()
        first = trainer.take_step(trainer.batches[0]).item()
        trainer.run(Budget(0, 60))
        losses.append(trainer.take_step(trainer.batches[0]).item())
        assert losses[-1] < 0.7 * first
    assert losses[1] == pytest.approx(losses[0], rel=0.15)
