"""Properties of a training step that decide its speed and memory on a GPU, checked on the CPU."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rtiod.continual.methods import Hyperparameters, Method
from rtiod.continual.student import create_student
from rtiod.continual.train_phase import build_losses, build_transforms
from rtiod.data.mosaic import ObjectPool
from rtiod.models.config import PRESETS
from rtiod.models.detector import DetectionModel
from rtiod.training.auto_config import choose_batch_size
from rtiod.training.device_sampler import DeviceSampler
from rtiod.training.hardware import Hardware
from rtiod.training.trainer import DetectionObjective, Trainer
from rtiod_runtime.model_store.preprocessing import Preprocessing
from toy_training import CLASSES, CPU, PREPROCESSING, TOY_CONFIG, create_batch, create_view, draw_squares

FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "zeros"}


class TransferCounter(TorchFunctionMode):
    """Counts the calls that on a GPU would read from the device or create a tensor on the host."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        is_host_tensor = name in ("tensor", "as_tensor", "new_tensor") or (
            name in FACTORIES and "device" not in keywords
        )
        if is_host_tensor or name in ("cpu", "item", "tolist", "__bool__", "__int__", "__float__"):
            self.counts[name] += 1
        return function(*arguments, **keywords)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(function.__name__.split(".")[0])
        return function(*arguments, **(keywords or {}))


def create_trainer(methods, hardware=CPU, **config):
    torch.manual_seed(0)
    parent = DetectionModel(TOY_CONFIG.model_copy(update=config), PREPROCESSING, 2)
    classes = [info.model_copy(update={"output": index}) for index, info in enumerate(CLASSES[:2])] + CLASSES[2:]
    student = create_student(parent, classes, {2, 3})
    sampler = DeviceSampler([ObjectPool([draw_squares([2, 3], 0)])], PREPROCESSING, hardware.device, flip=True)
    rates = student.model.get_learning_rates(student.model.preset.update_learning_rates)
    transforms, losses = build_transforms(student, methods), build_losses(student, methods, Hyperparameters())
    return Trainer(student.model, rates, sampler, hardware, 0, transforms=transforms, extra_losses=losses)


@pytest.mark.parametrize(
    ("methods", "config"),
    [(set(Method), {"base_prototypes": True}), (set(Method) - {Method.top_ten}, {"foveated": True})],
)
def test_step_with_all_methods_synchronizes_only_in_matcher(methods, config):
    trainer = create_trainer(methods, **config)
    trainer.take_step(trainer.batches[0])
    with TransferCounter() as transfers:
        trainer.take_step(trainer.batches[1])
    assert transfers.counts == {"cpu": 1}
    with OperatorRecorder() as operators:  # this also sees the backward pass
        trainer.take_step(trainer.batches[2])
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "unique", "equal"} & set(operators.names)
    assert operators.names.count("lift_fresh") == 1  # the matcher's assignments, from NumPy


def test_step_in_bfloat16_trains_every_parameter_after_frozen_stem(monkeypatch):
    monkeypatch.setattr(Hardware, "half_precision", torch.bfloat16)
    trainer = create_trainer(set(), Hardware(torch.device("cpu")))
    assert trainer.take_step(trainer.batches[0]).isfinite()
    frozen = {name for name, parameter in trainer.model.named_parameters() if parameter.grad is None}
    assert frozen == {name for name, _ in trainer.model.named_parameters() if "stem" in name or "stages.0" in name}


class FakeJetson(Hardware):
    memory_bytes = int(7.4 * 2**30)  # what an 8 GB module reports


@pytest.mark.parametrize("preset", ["small", "general", "tiny", "r18", "r50"])
def test_choose_batch_size_on_8_gb_keeps_activations_under_2_gb(preset):
    """Extrapolates the saved FP32 activations to 640x640. Mixed precision needs about two thirds of them."""
    model = DetectionModel(PRESETS[preset], Preprocessing(width=640, height=640), 80)
    batch_size = choose_batch_size(model, FakeJetson(torch.device("cuda")))
    objective = DetectionObjective(model.requires_grad_(False))
    torch.nn.ModuleList(model.get_learning_rates(model.preset.base_learning_rates)).requires_grad_(True)

    def measure_saved_bytes(repeats):
        batch, storages = create_batch([create_view([0.2, 0.2, 0.5, 0.5], [0])]), {}

        def record(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            objective(batch._replace(images=batch.images.repeat(1, repeats, 1, 1)))
        return sum(storages.values())

    single, double = measure_saved_bytes(1), measure_saved_bytes(2)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    image_bytes = single - weights + 24 * (double - single)
    assert batch_size * image_bytes * 2 / 3 < 2 << 30


def test_finish_after_compile_returns_eager_model(monkeypatch):
    """Dynamo's eager backend traces the graphs without a compiler."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    eager, compiled = create_trainer(set()), create_trainer(set())
    compiled.compile()
    torch.testing.assert_close(*(trainer.take_step(trainer.batches[0]) for trainer in (eager, compiled)))
    assert "forward" not in vars(compiled.finish().backbone)
