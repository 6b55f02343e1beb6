"""The table of export formats, and a backend's configuration. The CLI imports this module, so it must stay light."""

from typing import Literal, NamedTuple

Precision = Literal["fp32", "fp16", "int8"]
BackendName = Literal["onnx", "openvino", "cuda", "tensorrt", "tensorrt-plain", "torch-cuda"]
BackendChoice = Literal["auto", "cpu", BackendName]
Format = Literal[BackendName, "onnx-symmetric"]


class ExportFormat(NamedTuple):
    library: Literal["onnxruntime", "openvino", "tensorrt", "torch"]  # runs and verifies the export
    on_gpu: bool
    # What the graph is laid out for. All but "cpu" have static shapes; "tensorrt" has symmetric INT8 scales.
    target: Literal["cpu", "cuda", "tensorrt"]
    suffix: str
    precisions: tuple[Precision, ...] = ("fp32", "fp16", "int8")
    attention_kernel: bool = False  # deformable attention runs as rtiod's CUDA kernel


EXPORT_FORMATS: dict[Format, ExportFormat] = {
    "onnx": ExportFormat("onnxruntime", False, "cpu", "onnx"),
    "openvino": ExportFormat("openvino", False, "cpu", "onnx"),
    "onnx-symmetric": ExportFormat("onnxruntime", False, "tensorrt", "onnx"),  # for other TensorRT tools
    "cuda": ExportFormat("onnxruntime", True, "cuda", "onnx", ("fp32", "fp16")),
    "tensorrt": ExportFormat("tensorrt", True, "tensorrt", "engine", attention_kernel=True),
    "tensorrt-plain": ExportFormat("tensorrt", True, "tensorrt", "engine"),
    "torch-cuda": ExportFormat("torch", True, "cuda", "safetensors", ("fp32", "fp16"), attention_kernel=True),
}


class BackendConfig(NamedTuple):
    backend: Format
    precision: Precision

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}"

    @property
    def format(self) -> ExportFormat:
        return EXPORT_FORMATS[self.backend]

    @property
    def is_engine(self) -> bool:
        return self.format.library == "tensorrt"

    @property
    def on_gpu(self) -> bool:
        return self.format.on_gpu
