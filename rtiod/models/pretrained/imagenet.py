"""Backbone initialization from timm's ImageNet ResNets."""

import re

import torch
from safetensors.torch import load_file
from scipy.linalg import qr
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.backbones.resnet import ResNet
from rtiod.models.config import PRESETS, BackboneConfig
from rtiod.models.layers import ConvNorm
from rtiod.models.pretrained.hub import download_hub_file

_SOURCES = {"basic": ("timm/resnet18.a1_in1k", "r18"), "bottleneck": ("timm/resnet50.a1_in1k", "r50")}
_RENAMES = (
    (r"^conv1", "stem.0.conv"),
    (r"^bn1", "stem.0.norm"),
    (r"^layer(\d)", lambda match: f"stages.{int(match[1]) - 1}"),
    (r"\.conv(\d)", lambda match: f".convs.{int(match[1]) - 1}.conv"),
    (r"\.bn(\d)", lambda match: f".convs.{int(match[1]) - 1}.norm"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.norm"),
)
_RIDGE = 1e-3
_STEM_STEPS = 300


def load_imagenet_weights(backbone: ResNet, config: BackboneConfig, pixels: Tensor) -> None:
    """Load the weights into `backbone`. One of another shape is fitted to them on the normalized `pixels`."""
    hub_id, preset = _SOURCES[config.block]
    source_config = PRESETS[preset].backbone.model_copy(update={"variant_d": False})
    teacher = ResNet(source_config).eval()
    weights = load_file(download_hub_file(hub_id, "model.safetensors"))
    teacher.load_state_dict({_rename_key(key): value for key, value in weights.items() if not key.startswith("fc.")})
    first = teacher.get_parameter("stem.0.conv.weight")
    first.data = first.data.flip(1)  # RGB to BGR
    if config == source_config:
        backbone.load_state_dict(teacher.state_dict())
    else:
        (_fit_variant_d if config.variant_d else prune_channels)(backbone, teacher, pixels)


def _rename_key(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _fit_variant_d(student: ResNet, teacher: ResNet, pixels: Tensor) -> None:
    """Copy the stages, and train the three-convolution stem to imitate the teacher's single one."""
    for key in student.stages.load_state_dict(teacher.stages.state_dict(), strict=False).missing_keys:
        if key.endswith("conv.weight"):  # a projection where the teacher has none
            nn.init.dirac_(student.stages.get_parameter(key))
    side = 64
    patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    optimizer = torch.optim.Adam(student.stem.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=_STEM_STEPS)
    for _ in range(_STEM_STEPS):
        batch = patches[torch.randint(len(patches), (8,))]
        optimizer.zero_grad()
        functional.mse_loss(student.stem(batch), teacher.stem(batch).detach()).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def prune_channels(student: ResNet, teacher: ResNet, pixels: Tensor) -> None:
    """Keep the teacher's least redundant channels, and rebuild the dropped ones from them by least squares."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        inputs[module], outputs[module] = arguments[0], output

    for name, module in teacher.named_modules():
        if isinstance(module, ConvNorm) or re.fullmatch(r"stages\.\d\.0", name):
            module.register_forward_hook(record)
    teacher(pixels)

    def fit(name: str, layer: ConvNorm, features: Tensor) -> None:
        source = teacher.get_submodule(name)
        # Layers that write to one residual stream must all keep the same channels.
        stage = 0 if name.startswith("stem") else int(name.split(".")[1])
        reference = source if name.endswith("convs.0") else teacher.get_submodule(f"stages.{stage}.0")
        kept = _select_channels(outputs[reference], layer.conv.out_channels)
        weight = source.get_parameter("conv.weight")[kept]
        layer.conv.weight.copy_(torch.einsum("oihw,si->oshw", weight, _fit_ridge(features, inputs[source])))
        norm = {key: value[kept] for key, value in source.get_submodule("norm").state_dict().items() if value.ndim}
        # The regression's intercept goes into the norm.
        expected = source.get_submodule("conv")(inputs[source])[:, kept]
        norm["running_mean"] += (layer.conv(features) - expected).mean((0, 2, 3))
        layer.norm.load_state_dict(norm, strict=False)

    # Each layer is fitted as the student's own features reach it, so it corrects the errors before it.
    hooks = [
        module.register_forward_pre_hook(lambda layer, arguments, name=name: fit(name, layer, arguments[0]))
        for name, module in student.named_modules()
        if isinstance(module, ConvNorm)
    ]
    student.eval()(pixels)
    for hook in hooks:
        hook.remove()


def _flatten_centered(features: Tensor) -> Tensor:
    rows = features.permute(0, 2, 3, 1).flatten(0, 2)
    return rows - rows.mean(0)


def _select_channels(features: Tensor, count: int) -> Tensor:
    rows = _flatten_centered(features)
    values, vectors = torch.linalg.eigh((rows.T @ rows).double())
    _, order = qr((vectors * values.clamp(min=0).sqrt()).T.numpy(), mode="r", pivoting=True)
    return torch.from_numpy(order[:count]).long()


def _fit_ridge(features: Tensor, targets: Tensor) -> Tensor:
    """Return the matrix [feature channels, target channels] that best predicts one map from the other."""
    rows = _flatten_centered(features)
    gram = (rows.T @ rows).double()
    gram += _RIDGE * gram.diag().mean() * torch.eye(len(gram))
    return torch.linalg.solve(gram, (rows.T @ _flatten_centered(targets)).double()).float()
