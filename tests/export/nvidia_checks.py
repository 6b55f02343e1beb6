"""Runs rtiod on NVIDIA's real libraries that load without a GPU. Each is imported as `tensorrt`, in a new process."""

import os
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace


def check_plugin(tensorrt):
    from rtiod_export.plugin import tensorrt_plugin
    from rtiod_export.plugin.kernel import OPERATOR, Layout
    from rtiod_runtime.backends.gpu.engines import get_logger

    get_logger()  # registers the plugin
    creator = tensorrt.get_plugin_registry().get_creator(OPERATOR, "1", "")
    assert [field.name for field in creator.field_names] == list(Layout._fields)
    layout = Layout((48, 24, 12), (80, 40, 20), (3, 6, 3), 8, 32, 0.5)
    built = tensorrt_plugin.DeformablePlugin(layout)
    # Through the C++ interface, as loading an engine does.
    fields = built.get_fields_to_serialize()
    plugin = tensorrt.IPluginCreatorV3One.create_plugin(creator, "layer", fields, tensorrt.TensorRTPhase.RUNTIME)
    assert plugin.layout == plugin.attach_to_context(None).layout == layout
    core = tensorrt.IPluginV3.get_capability_interface(plugin, tensorrt.PluginCapabilityType.CORE)
    assert (core.plugin_name, core.plugin_version, plugin.num_outputs) == (OPERATOR, "1", 1)

    fp16, fp32 = tensorrt.float16, tensorrt.float32
    assert plugin.get_output_data_types([fp16, fp32, fp32, fp32]) == [fp32]
    tensorrt.TensorFormat = SimpleNamespace(LINEAR=0)  # the lean bindings lack this one enumeration
    for layout_format, dtype, supported in (
        (0, fp32, [0, 1, 2, 3, 4]),
        (0, fp16, [0]),
        (0, tensorrt.int8, []),
        (1, fp32, []),
    ):
        tensors = [SimpleNamespace(desc=SimpleNamespace(format=layout_format, type=dtype))] * 5
        assert [each for each in range(5) if plugin.supports_format_combination(each, tensors, 4)] == supported
    (shape,) = plugin.get_output_shapes([tensorrt.DimsExprs(3)] * 4, [], None)
    assert isinstance(shape, tensorrt.DimsExprs)
    assert len(shape) == 3

    launches = []
    tensorrt_plugin.launch_attention = lambda *arguments: launches.append(arguments)
    descriptors = [tensorrt.PluginTensorDesc() for _ in range(4)]
    descriptors[0].type, descriptors[3].dims = fp16, tensorrt.Dims([1, 300, 4])
    plugin.enqueue(descriptors, [], [10, 20, 30, 40], [50], 0, 7)
    assert launches == [(layout, True, 1, 300, [10, 20, 30, 40, 50], 7)]


def check_builds(_tensorrt, *paths):
    from rtiod_runtime.backends.gpu import engines

    engines.resolve_name = lambda _: list  # TensorRT-RTX takes no plugins
    engines.get_total_memory = lambda: 8 << 30
    for path in map(Path, paths):
        assert len(engines.build_engine(path.read_bytes())) > 100_000


if __name__ == "__main__":
    package, check, *arguments = sys.argv[1:]
    import_module(f"{package}_libs")
    sys.modules["tensorrt"] = import_module(f"{package}_bindings")
    globals()[check](sys.modules["tensorrt"], *arguments)
    os._exit(0)  # without a GPU, these libraries crash when they are torn down
