import pytest
import torch

from rtiod import RtiodError
from rtiod.training.loop import Budget, TrainingLoop
from rtiod.training.optimizer import orthogonalize
from toy_training import CPU, take_distributed_step


class NormalizedLinear(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16))

    def forward(self, batch):
        return (super().forward(batch) - batch).square().mean()


def create_loop(non_finite_steps):
    torch.manual_seed(0)
    batches = [torch.randn(8, 16) * (torch.nan if step in non_finite_steps else 1) for step in range(40)]
    objective = NormalizedLinear()
    return objective, TrainingLoop(objective, {objective: 0.05}, batches, CPU)


@pytest.mark.parametrize("shape", [(32, 200), (200, 32)])
def test_orthogonalize_gives_singular_values_near_one(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize(1e-3 * torch.randn(2, *shape)))
    assert 0.6 < values.min() <= values.max() < 1.3


def test_run_with_non_finite_step_changes_no_weight_or_statistic():
    objective, loop = create_loop(non_finite_steps={5})
    loop.run(Budget(0, 20), until=0.25)
    before = {name: tensor.clone() for name, tensor in objective.state_dict().items() if tensor.is_floating_point()}
    loop.run(Budget(0, 20), until=0.3)
    assert loop.step == 6
    assert all(torch.equal(tensor, objective.state_dict()[name]) for name, tensor in before.items())
    loss = objective.eval()(loop.batches[0])
    loop.run(Budget(0, 20))
    assert objective(loop.batches[0]) < 0.7 * loss


@pytest.mark.parametrize(("steps", "last_step"), [(3, 3), (40, 20)])
def test_run_with_only_non_finite_steps_raises(steps, last_step):
    with pytest.raises(RtiodError, match=f"not finite at step {last_step}"):
        create_loop(range(40))[1].run(Budget(0, steps))


def test_run_warms_up_and_decays_learning_rate():
    _, loop = create_loop(())
    rates = []
    loop.run(Budget(0, 20), after_step=lambda: rates.append(loop.optimizers[0].param_groups[0]["lr"] / 0.05))
    assert [rates[step] for step in (0, 5, 12, 19)] == pytest.approx([1, 1, 0.5, 0.02])


def test_take_step_in_two_processes_shares_weights_and_averages_gradients(tmp_path):
    torch.multiprocessing.spawn(take_distributed_step, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)
