"""A graph, a label file and a configuration for DeepStream's nvinfer. trtexec builds the graph as it is."""

import onnx
import onnx.parser

from rtiod_runtime.backends import INPUT_NAME
from rtiod_runtime.inference.postprocess import Postprocessor
from rtiod_runtime.model_store.manifest import Manifest

PLANAR_INPUT, OUTPUT = "pixels", "detections"
FILENAMES = GRAPH_FILE, LABELS_FILE, CONFIG_FILE = "model.onnx", "labels.txt", "nvinfer.txt"
CONFIG_HEADING = "# Written by rtiod export"


def adapt_graph(model: onnx.ModelProto, manifest: Manifest, detection_count: int) -> None:
    """Give a standalone graph nvinfer's interface, in place.

    The input is float BGR [1, 3, H, W] on the 0-255 scale. The output is [1, K, 6]: xyxy, score and class.
    """
    graph, size = model.graph, f"{manifest.preprocessing.height}, {manifest.preprocessing.width}"
    # The network's first step is a cast to float, so it takes floats as well as bytes.
    wrapper = onnx.parser.parse_graph(f"""
        wrapper (float[1, 3, {size}] {PLANAR_INPUT}) => (float[1, {detection_count}, 6] {OUTPUT}) {{
            {INPUT_NAME} = Transpose <perm = [0, 2, 3, 1]> ({PLANAR_INPUT})
            last_axis = Constant <value = int64[1] {{-1}}> ()
            class_ids = Cast <to = 1> (labels)
            score_column = Unsqueeze (scores, last_axis)
            class_column = Unsqueeze (class_ids, last_axis)
            {OUTPUT} = Concat <axis = -1> (boxes, score_column, class_column)
        }}
    """)
    graph.node.insert(0, wrapper.node[0])
    graph.node.extend(wrapper.node[1:])
    del graph.input[:], graph.output[:]
    graph.input.extend(wrapper.input)
    graph.output.extend(wrapper.output)


def format_labels(manifest: Manifest) -> str:
    """nvinfer ends a name at a semicolon or a line break."""
    return "".join(" ".join(name.replace(";", ",").split()) + "\n" for name in manifest.class_names)


def format_nvinfer_config(manifest: Manifest, postprocessor: Postprocessor) -> str:
    thresholds = "".join(
        f"\n[class-attrs-{index}]\npre-cluster-threshold={threshold:g}\n"
        for index, threshold in enumerate(postprocessor.thresholds)
    )
    return f"""{CONFIG_HEADING} for model {manifest.model_id}. Build the engine on the device that will run it:
#   trtexec --onnx={GRAPH_FILE} --stronglyTyped --noTF32 --saveEngine=model.engine
[property]
gie-unique-id=1
model-engine-file=model.engine
labelfile-path={LABELS_FILE}
num-detected-classes={len(manifest.classes)}
batch-size=1
# A detector of BGR pixels, which it normalises itself.
network-type=0
model-color-format=1
net-scale-factor=1
maintain-aspect-ratio={int(manifest.preprocessing.fit == "letterbox")}
symmetric-padding=0
# Bilinear, since the default of nearest-neighbour loses small objects.
scaling-filter=1
# The graph has already dropped duplicates.
cluster-mode=4
# DeepStream-Yolo's parser reads rows of x1, y1, x2, y2, score and class.
parse-bbox-func-name=NvDsInferParseYolo
custom-lib-path=libnvdsinfer_custom_impl_Yolo.so
{thresholds}"""
