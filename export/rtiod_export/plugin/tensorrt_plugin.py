"""The kernel as a TensorRT IPluginV3. It must be registered in every process that parses or loads an engine."""

from functools import cache
from typing import Any

import numpy as np
import tensorrt

from rtiod_export.plugin.kernel import OPERATOR, Layout, launch_attention

_VERSION, _NAMESPACE = "1", ""  # what the ONNX parser looks for by default
_VALUES, _BOXES = 0, 3  # input indices


def _build_fields(arrays: dict[str, np.ndarray]) -> Any:
    """The fields point into `arrays`, which must outlive them."""
    field_types = {"i": tensorrt.PluginFieldType.INT32, "f": tensorrt.PluginFieldType.FLOAT32}
    fields = [tensorrt.PluginField(name, array, field_types[array.dtype.kind]) for name, array in arrays.items()]
    return tensorrt.PluginFieldCollection(fields)


def _convert_layout(layout: Layout) -> dict[str, np.ndarray]:
    return {
        name: np.array(value, np.float32 if name == "offset_scale" else np.int32, ndmin=1)
        for name, value in layout._asdict().items()
    }


class DeformablePlugin(
    tensorrt.IPluginV3, tensorrt.IPluginV3OneCore, tensorrt.IPluginV3OneBuild, tensorrt.IPluginV3OneRuntime
):
    """Inputs: values in FP32 or FP16, then offsets, logits and boxes in FP32. The output is FP32."""

    def __init__(self, layout: Layout) -> None:
        tensorrt.IPluginV3.__init__(self)
        tensorrt.IPluginV3OneCore.__init__(self)
        tensorrt.IPluginV3OneBuild.__init__(self)
        tensorrt.IPluginV3OneRuntime.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = OPERATOR, _VERSION, _NAMESPACE
        self.num_outputs = 1
        self.layout = layout
        self._arrays = _convert_layout(layout)
        self._fields = _build_fields(self._arrays)

    def get_capability_interface(self, _kind: Any) -> "DeformablePlugin":
        return self

    def clone(self) -> "DeformablePlugin":
        return DeformablePlugin(self.layout)

    def attach_to_context(self, _context: Any) -> "DeformablePlugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._fields

    def get_output_data_types(self, _input_types: list[Any]) -> list[Any]:
        return [tensorrt.float32]

    def get_output_shapes(self, inputs: list[Any], _shape_inputs: list[Any], _expressions: Any) -> list[Any]:
        shape = tensorrt.DimsExprs(3)
        shape[0], shape[1], shape[2] = inputs[_BOXES][0], inputs[_BOXES][1], inputs[_VALUES][2]
        return [shape]

    def supports_format_combination(self, position: int, tensors: list[Any], _inputs: int) -> bool:
        tensor = tensors[position].desc
        types = (tensorrt.float32, tensorrt.float16) if position == _VALUES else (tensorrt.float32,)
        return bool(tensor.format == tensorrt.TensorFormat.LINEAR and tensor.type in types)

    def configure_plugin(self, _inputs: list[Any], _outputs: list[Any]) -> None:
        """The bindings require this, but the layout already holds all there is to configure."""

    def on_shape_change(self, _inputs: list[Any], _outputs: list[Any]) -> None:
        """Required too; `enqueue` reads the shapes itself."""

    def set_tactic(self, _tactic: int) -> None:
        """The kernel has one tactic."""

    def enqueue(
        self, descriptors: list[Any], _: list[Any], inputs: list[int], outputs: list[int], _workspace: int, stream: int
    ) -> None:
        half, boxes = descriptors[_VALUES].type == tensorrt.float16, descriptors[_BOXES].dims
        launch_attention(self.layout, half, boxes[0], boxes[1], [*inputs, *outputs], stream)


class DeformableCreator(tensorrt.IPluginCreatorV3One):
    def __init__(self) -> None:
        tensorrt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = OPERATOR, _VERSION, _NAMESPACE
        self._arrays = _convert_layout(Layout((0,), (0,), (0,), 0, 0, 0.0))
        self._fields = self.field_names = _build_fields(self._arrays)

    def create_plugin(self, _name: str, fields: Any, _phase: Any) -> DeformablePlugin:
        values = {field.name: field.data.tolist() for field in fields}
        heights, widths, points, heads, channels, offset_scale = (tuple(values[name]) for name in Layout._fields)
        return DeformablePlugin(Layout(heights, widths, points, heads[0], channels[0], offset_scale[0]))


@cache
def register_plugin() -> DeformableCreator:
    """The registry does not own its creators, so the cache keeps this one alive."""
    creator = DeformableCreator()
    tensorrt.get_plugin_registry().register_creator(creator, _NAMESPACE)
    return creator
