"""Adds non-maximum suppression to a detector's graph, so that any ONNX runtime returns finished boxes."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from export.metadata import DETECTIONS_NAME, LOGITS_NAME
from fedbn.readers.limits import MAX_BOXES
from fedbn.task_types.object_detection.boxes import NMS_IOU_THRESHOLD

MIN_GRAPH_SCORE = 0.05


def add_detection_output(model: onnx.ModelProto, input_shape: tuple[int, ...]) -> None:
    """Add the output `DETECTIONS_NAME`. A row is an image index, x1, y1, x2, y2 in pixels, a score and a class index.

    The operators have the same form in every opset from 13 on.
    """
    graph = model.graph

    def add_constant(values: object, dtype: type = np.int64) -> str:
        name = f"{DETECTIONS_NAME}/constant_{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def add_node(op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{DETECTIONS_NAME}/{op_type}_{len(graph.node)}"
        graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def slice_last_axis(tensor: str, start: int, end: int) -> str:
        return add_node("Slice", tensor, add_constant([start]), add_constant([end]), add_constant([-1]))

    fractions = add_node(
        "Clip", slice_last_axis(LOGITS_NAME, 0, 4), add_constant(0, np.float32), add_constant(1, np.float32)
    )
    boxes = add_node("Mul", fractions, add_constant(input_shape[:0:-1] * 2, np.float32))
    logits = slice_last_axis(LOGITS_NAME, 4, np.iinfo(np.int32).max)
    scores = add_node("Transpose", add_node("Sigmoid", logits), perm=[0, 2, 1])
    thresholds = (add_constant([value], np.float32) for value in (NMS_IOU_THRESHOLD, MIN_GRAPH_SCORE))
    indices = add_node("NonMaxSuppression", boxes, scores, add_constant([MAX_BOXES]), *thresholds)  # image, class, cell
    float_indices = add_node("Cast", indices, to=TensorProto.FLOAT)
    columns = (
        slice_last_axis(float_indices, 0, 1),
        add_node("GatherND", boxes, add_node("Gather", indices, add_constant([0, 2]), axis=1)),
        add_node("Unsqueeze", add_node("GatherND", scores, indices), add_constant([1])),
        slice_last_axis(float_indices, 1, 2),
    )
    graph.node.append(helper.make_node("Concat", columns, [DETECTIONS_NAME], DETECTIONS_NAME, axis=1))
    graph.output.append(helper.make_tensor_value_info(DETECTIONS_NAME, TensorProto.FLOAT, ["detection", 7]))
