"""A TensorRT engine. Every call here is in both the 10.3 and the 11 API."""

from collections.abc import Sequence

import numpy as np
import tensorrt

from rtiod_runtime.backends import INPUT_NAME, Queries, count_class_slots
from rtiod_runtime.backends.gpu.driver import Stream
from rtiod_runtime.backends.gpu.engines import load_engine
from rtiod_runtime.backends.gpu.graph_backend import (
    CudaGraphBackend,
    DeviceModel,
    Enqueue,
    build_output_dtype,
    locate_outputs,
)
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import Manifest


class TensorRtModel(DeviceModel):
    def __init__(self, plan: bytes, outputs: Sequence[str]) -> None:
        self.stream = Stream()
        engine = load_engine(plan)
        self._context = engine.create_execution_context()  # it keeps the engine alive
        if self._context is None:
            raise RtiodError("TensorRT cannot create an execution context; check the GPU's free memory")
        shapes = {name: tuple(engine.get_tensor_shape(name))[1:] for name in (INPUT_NAME, *outputs)}
        self.input_shape = shapes[INPUT_NAME]
        self.output_dtype = build_output_dtype(
            {name: (tensorrt.nptype(engine.get_tensor_dtype(name)), shapes[name]) for name in outputs}
        )

    def prepare_image(self, input_address: int, output_address: int) -> Enqueue:
        addresses = {INPUT_NAME: input_address} | locate_outputs(self.output_dtype, output_address)

        def enqueue() -> None:
            for name, address in addresses.items():
                self._context.set_tensor_address(name, address)
            if not self._context.execute_async_v3(self.stream.handle):
                raise RtiodError("TensorRT could not run the engine; run `rtiod doctor --gpu`")

        enqueue()  # creates what capture forbids: TensorRT's lazy resources and the plugin's kernel
        return enqueue


class RefittableEngineBackend(CudaGraphBackend):
    """Drops the spare class slots from the scores of a served engine."""

    def __init__(self, model: TensorRtModel, manifest: Manifest, batch_size: int) -> None:
        branch_columns = count_class_slots(manifest.base_classes) + np.arange(manifest.branch_classes)
        self._columns = np.concatenate((np.arange(manifest.base_classes), branch_columns))
        super().__init__(model, manifest.preprocessing, batch_size)

    def run(self, image: np.ndarray) -> list[np.ndarray]:
        outputs, index = super().run(image), Queries._fields.index("scores")
        outputs[index] = outputs[index][:, self._columns]
        return outputs
