"""transformers' RT-DETR checkpoints, with random weights that keep the activations alive."""

import torch
import transformers

from rtiod.diagnostics.baselines import BACKBONE_SETTINGS, MODEL_SETTINGS

NAMES = ["person", "Fußgänger", "traffic light", "dog", "kite"]


def randomised_checkpoint(folder, family, preset, processor_options, names=NAMES, **save_options):
    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **BACKBONE_SETTINGS[preset])
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone, id2label=dict(enumerate(names)), **MODEL_SETTINGS[preset]
    )
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("n_points_scale", "num_batches_tracked")):
            continue
        if tensor.ndim > 1:
            tensor.normal_(0, (0.3 if "bbox" in name else 1.25) * tensor[0].numel() ** -0.5)
        elif name.endswith(("running_var", "weight")):
            tensor.uniform_(0.8, 1.2)
        else:
            tensor.normal_(0, 0.1)
    model.save_pretrained(folder, **save_options)
    processor = transformers.RTDetrImageProcessorPil(**processor_options)
    processor.save_pretrained(folder)
    return type(model).from_pretrained(folder).eval(), processor
