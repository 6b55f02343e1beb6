"""ImageNet initialization of a model's backbone."""

from rtiod.models.backbones.resnet import ResNet
from rtiod.models.detector import DetectionModel
from rtiod.models.input_images import InputImages
from rtiod.models.pretrained.imagenet import load_imagenet_weights
from rtiod.training.batches import Batches, CanvasSampler
from rtiod.training.device_sampler import DeviceSampler

_SAMPLE_COUNT = 16


def initialize_backbone(model: DetectionModel, sampler: CanvasSampler | DeviceSampler, seed: int) -> None:
    """`model` is on the CPU. A pruned or ResNet-D backbone is fitted to ImageNet's on images from `sampler`."""
    if not isinstance(model.backbone, ResNet):
        model.backbone.load_imagenet()
        return
    if isinstance(sampler, DeviceSampler):
        images = sampler.sample_batch(_SAMPLE_COUNT, seed).images.cpu()
    else:
        images = Batches(sampler, _SAMPLE_COUNT, (seed,))[0].images
    load_imagenet_weights(model.backbone, model.config.backbone, model.compute_backbone_input(InputImages(images)))
