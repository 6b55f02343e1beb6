"""Fakes of the CUDA driver, TensorRT and ONNX Runtime's CUDA provider. Kernels are the real source, built by g++.

They test rtiod's own logic. They cannot show that NVIDIA's libraries behave the same way.
"""

import ctypes
import subprocess
import sys
from collections import Counter
from functools import cache, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock, local
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from rtiod_runtime.backends import INPUT_NAME
from rtiod_runtime.utils import gpu_device
from support import find_program

TOTAL_MEMORY = 8 << 30
_CpuSession = onnxruntime.InferenceSession
_HOST_PROGRAM = """
#include <math.h>
#define __global__
#define __device__
struct { int x; } blockIdx, threadIdx, blockDim = {128};
struct Address { void* pointer; template <class T> operator T*() { return *(T**)pointer; } };
SOURCE
extern "C" void launch(int threads, void** arguments) {
  for (blockIdx.x = 0; blockIdx.x * 128 < threads; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < 128; ++threadIdx.x) CALL;
}
"""
_TENSORRT_IMPORTERS = (  # in import order
    "rtiod_runtime.backends.gpu.engines",
    "rtiod_runtime.backends.gpu.tensorrt_model",
    "rtiod_runtime.backends.gpu.packaged_engine",
    "rtiod_export.tensorrt.refit",
)


@cache
def _compile_for_host(source, call):
    with TemporaryDirectory() as directory:
        path = Path(directory, f"{abs(hash(source))}.so")
        compiler = [find_program("g++"), "-O1", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", path]
        program = _HOST_PROGRAM.replace("CALL", call).replace("SOURCE", source)
        subprocess.run(compiler, input=program, text=True, check=True)
        return ctypes.CDLL(str(path))


def _run_kernel(source, name, thread_count, arguments, _stream=0):
    forms = ("*(int*)arguments[%d]" if type(each) is ctypes.c_int else "Address{arguments[%d]}" for each in arguments)
    library = _compile_for_host(source, f"{name}({', '.join(form % index for index, form in enumerate(forms))})")
    library.launch(thread_count, (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments)))


def install_host_kernels(monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr("rtiod_runtime.backends.gpu.kernels.launch_kernel", _run_kernel)


class FakeDevice:
    """Work is asynchronous: it runs only when its stream is synchronised, or is recorded during a capture."""

    def __init__(self):
        self.calls = Counter()  # made by the host, by name
        self.builds = []  # the builder configuration of each engine build
        self.corrupt_engine = lambda _graph, _refittable: None  # may modify the graph of an engine being built
        self.fixed_weights = set()  # that the refitter does not offer
        self._queue, self._recording, self._allocations = [], None, []
        self._lock, self._thread = RLock(), local()

    def submit(self, name, work):
        assert getattr(self._thread, "has_context", False), "this thread has no current context"
        with self._lock:
            self.calls[name] += 1
            (self._queue if self._recording is None else self._recording).append(work)
        return True

    def synchronize(self, _stream=None):
        with self._lock:
            assert self._recording is None, "a capture forbids synchronisation"
            self.calls["synchronize"] += 1
            while self._queue:
                self._queue.pop(0)()

    def allocate(self, size):
        self.calls["allocate"] += 1
        self._allocations.append(memory := np.zeros(size + 256, np.uint8))
        return -(-memory.ctypes.data // 256) * 256

    def get_driver_functions(self):
        def copy(name, destination, source, size, _stream):
            self.submit(name, partial(ctypes.memmove, destination, source, size))

        def end_capture(_stream):
            graph, self._recording = self._recording, None
            return graph

        return {
            "cuInit": id,
            "cuDeviceGet": id,
            "cuDevicePrimaryCtxRetain": id,
            "cuCtxSetCurrent": lambda _: setattr(self._thread, "has_context", True),
            "cuDeviceTotalMem": lambda _: TOTAL_MEMORY,
            "cuMemAlloc": self.allocate,
            "cuMemAllocHost": self.allocate,
            "cuStreamCreate": lambda _: 1,
            "cuMemcpyHtoDAsync": partial(copy, "upload"),
            "cuMemcpyDtoHAsync": partial(copy, "download"),
            "cuStreamSynchronize": self.synchronize,
            "cuStreamBeginCapture": lambda *_: setattr(self, "_recording", []),
            "cuStreamEndCapture": end_capture,
            "cuGraphInstantiate": lambda graph, _: graph,
            "cuGraphLaunch": lambda graph, _: self.submit("graph", lambda: [work() for work in graph]),
            "cuGraphDestroy": id,
        }


class FakeSession:
    """The CUDA provider. It runs on the CPU, where device addresses are host addresses."""

    def __init__(self, device, graph, options, providers):
        ((_, self.provider_options),) = providers
        self._device, self._session = device, _CpuSession(graph, options, providers=["CPUExecutionProvider"])
        self.get_inputs, self.disable_fallback = self._session.get_inputs, list
        self.get_providers = lambda: ["CUDAExecutionProvider"]
        device.session = self

    def io_binding(self):
        binding = self._session.io_binding()
        for name in ("bind_input", "bind_output"):
            method = getattr(binding, name)
            setattr(binding, name, lambda tensor, _device, *arguments, method=method: method(tensor, "cpu", *arguments))
        return binding

    def run_with_iobinding(self, binding, run_options):
        self._device.submit("network", partial(self._session.run_with_iobinding, binding))
        try:
            run_options.get_run_config_entry("disable_synchronize_execution_providers")
        except RuntimeError:
            self._device.synchronize()


class FakeEngine:
    """Its plan is an ONNX graph. It is also its own execution context."""

    def __init__(self, device, plan):
        self.device, self.graph, self._addresses = device, onnx.load_from_string(plan), {}
        self.set_tensor_address, self.serialize = self._addresses.__setitem__, self.graph.SerializeToString

    def create_execution_context(self):
        self._session = _CpuSession(self.serialize(), providers=["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]
        inputs = {INPUT_NAME: np.zeros(self._session.get_inputs()[0].shape, np.uint8)}
        self._examples = inputs | dict(zip(self._names, self._session.run(None, inputs), strict=True))
        return self

    def get_tensor_shape(self, name):
        return self._examples[name].shape

    def get_tensor_dtype(self, name):
        return self._examples[name].dtype

    def execute_async_v3(self, _stream):
        addresses, example = dict(self._addresses), self._examples[INPUT_NAME]
        assert not any(address % 256 for address in addresses.values())

        def work():
            image = np.frombuffer(ctypes.string_at(addresses[INPUT_NAME], example.size), np.uint8)
            outputs = self._session.run(None, {INPUT_NAME: image.reshape(example.shape)})
            for name, array in zip(self._names, outputs, strict=True):
                ctypes.memmove(addresses[name], array.ctypes.data, array.nbytes)

        return self.device.submit("network", work)


class FakeRefitter:
    """As TensorRT's: it rejects another size or type, and changes nothing until `refit_cuda_engine`."""

    def __init__(self, engine, _logger):
        is_refittable = engine.graph.doc_string == "refittable"
        tensors = engine.graph.graph.initializer if is_refittable else ()
        self._tensors = {tensor.name: tensor for tensor in tensors if tensor.name not in engine.device.fixed_weights}
        self._staged, self.get_all_weights = {}, self._tensors.keys

    def set_named_weights(self, name, array):
        current = numpy_helper.to_array(self._tensors[name])
        if is_valid := (array.size, array.dtype) == (current.size, current.dtype):
            self._staged[name] = array
        return is_valid

    def get_missing_weights(self):
        return [
            name for name, tensor in self._tensors.items() if tensor.data_type in (1, 10) and name not in self._staged
        ]

    def refit_cuda_engine(self):
        for name, array in self._staged.items():
            self._tensors[name].raw_data = array.tobytes()
        return bool(self._staged)


def _create_builder(device):
    def build(network, config):
        device.builds.append(config)
        network.graph.doc_string = "refittable" * ("REFIT" in config.flags)
        is_failure = device.corrupt_engine(network.graph, "REFIT" in config.flags)
        return None if is_failure else network.graph.SerializeToString()

    config = SimpleNamespace(flags={"TF32"}, limits={}, set_timing_cache=lambda *_: True)
    config.set_flag, config.clear_flag = config.flags.add, config.flags.remove
    config.set_memory_pool_limit = config.limits.__setitem__
    config.create_timing_cache = lambda _: SimpleNamespace(serialize=bytes)
    return SimpleNamespace(
        create_network=lambda _: SimpleNamespace(), create_builder_config=lambda: config, build_serialized_network=build
    )


def _create_parser(network, _logger):
    def parse(content):
        network.graph = onnx.load_from_string(content)
        return True

    return SimpleNamespace(parse=parse)


def install_fake_gpu(monkeypatch, cache_directory):
    """Return the device. The tensorrt and torch-cuda backends do not run on it; tensorrt-plain and cuda do."""
    driver, device = pytest.importorskip("cuda.bindings.driver"), FakeDevice()
    for name, function in device.get_driver_functions().items():
        monkeypatch.setattr(driver, name, lambda *args, call=function: (driver.CUresult.CUDA_SUCCESS, call(*args)))
    monkeypatch.setattr("rtiod_runtime.backends.gpu.driver._free_with", lambda *_: None)  # it outlives these patches
    monkeypatch.setattr(
        "rtiod_runtime.backends.gpu.kernels.launch_kernel",
        lambda source, name, *args: device.submit(name, partial(_run_kernel, source, name, *args)),
    )
    monkeypatch.setattr(gpu_device, "find_gpu", lambda: gpu_device.Gpu("fake", 87, 12060))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))

    def create_session(graph, options=None, providers=()):
        on_gpu = isinstance(providers[0], tuple)
        return FakeSession(device, graph, options, providers) if on_gpu else _CpuSession(graph, options, providers)

    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", list)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )

    tensorrt = ModuleType("tensorrt")
    vars(tensorrt).update(
        __spec__=ModuleSpec("tensorrt", None),
        __version__="0",
        nptype=np.dtype,
        Weights=np.asarray,
        Refitter=FakeRefitter,
        Builder=lambda _: _create_builder(device),
        OnnxParser=_create_parser,
        Logger=type("Logger", (), {"WARNING": 0, "__init__": lambda *_: None}),
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=partial(FakeEngine, device)),
        BuilderFlag=SimpleNamespace(TF32="TF32", REFIT="REFIT"),
        MemoryPoolType=SimpleNamespace(WORKSPACE="WORKSPACE"),
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=1),
    )
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    for name in _TENSORRT_IMPORTERS:
        sys.modules.pop(name, None)
        __import__(name)
    monkeypatch.setattr(sys.modules[_TENSORRT_IMPORTERS[0]], "resolve_name", lambda _: list)
    return device
