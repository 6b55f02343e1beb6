"""Serialization and copies of a model's weights."""

import copy

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save

from rtiod.models.config import ModelConfig
from rtiod.models.detector import DetectionModel
from rtiod.models.layers import ConvNorm
from rtiod_runtime.backends import Queries
from rtiod_runtime.errors import RtiodError, describe_validation_error
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.model_store.version import MANIFEST_FILENAME, WEIGHTS_FILENAME, Version


def serialize_weights(model: DetectionModel) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise RtiodError(f"the weights {name} are not finite, so nothing was saved; check the labels and retry")
    return save(tensors)


def build_model(manifest: Manifest, weights: bytes) -> DetectionModel:
    """Build a frozen model in eval mode from a manifest and the content of its safetensors file."""
    model = DetectionModel(
        ModelConfig.model_validate(manifest.architecture), manifest.preprocessing, manifest.base_classes
    )
    if manifest.branch_classes > model.general_classes:
        model.add_branch(manifest.branch_classes - model.general_classes)
    model.load_state_dict(load(weights))
    return model.eval().requires_grad_(False)


def load_model(version: Version) -> DetectionModel:
    try:
        return build_model(version.manifest, version.read_weights())
    except ValidationError as error:
        cause = describe_validation_error(error)
        raise RtiodError(f"{version.path / MANIFEST_FILENAME} is damaged ({cause}); restore it") from None
    except (RuntimeError, SafetensorError):
        path = version.path / WEIGHTS_FILENAME
        raise RtiodError(f"{path} does not fit its manifest; restore both from a copy") from None


def copy_weights(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Copy the tensors that both modules have. If their class counts differ, the leading rows are copied."""
    weights = source.state_dict()
    for name, tensor in target.state_dict().items():
        if name in weights and tensor.shape == weights[name].shape:
            tensor.copy_(weights[name])
        elif name in weights:
            tensor[: len(weights[name])] = weights[name][: len(tensor)]


def create_fused_model(model: DetectionModel) -> DetectionModel:
    """Return a CPU copy for inference, with batch norms and RepVGG branches fused into their convolutions."""
    model = copy.deepcopy(model).cpu().eval()
    for module in list(model.modules()):
        if isinstance(module, ConvNorm):
            module.fuse()
    return model.requires_grad_(False)


class TorchBackend:
    """The reference backend against which every export is compared."""

    resizes = False

    def __init__(self, model: DetectionModel) -> None:
        self.network = model.eval()

    @classmethod
    def from_version(cls, version: Version) -> "TorchBackend":
        return cls(load_model(version))

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> Queries:
        outputs = self.network(torch.from_numpy(image)[None].to(self.network.mean.device))
        return Queries(*(output[0].cpu().numpy() for output in outputs))
