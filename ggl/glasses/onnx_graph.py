"""An editor as an ONNX graph, for any batch, height and width.

PyTorch exports the edit of a tile, and the plan of where the tiles go. No exporter keeps a loop
whose length depends on the image, so the two loops that join them are written here.
"""

import logging
import warnings
from collections.abc import Callable, Sequence

import onnx
import torch
from torch import Tensor, nn

from ggl.data.filters import padded
from ggl.editors.editor import Context, Editor, Whole
from ggl.editors.tiled import Tiled

_OPSET = 18
_PLAN = "canvas", "thumbnails", "means", "tops", "row_fades", "lefts", "column_fades"

# Each loop cuts a piece from its source, has it edited, fades it, and adds it to its total.
_LOOP = """
    {n}_count = Size({starts})
    {n}_full = Shape({source})
    {n}_zeros = ConstantOfShape({n}_full)
    {n}_axis = Constant<value_ints = [{axis}]>()
    {n}_length = Gather({n}_full, {n}_axis)
    {n}_side = Shape<start = 1>({fades})
    {result} = Loop({n}_count, , {n}_zeros) <body = {n}
        (int64 {n}_index, bool {n}_go, float[?, 3, ?, ?] {n}_total)
        => (bool {n}_goes_on, float[?, 3, ?, ?] {n}_sum) {{
        {n}_goes_on = Identity({n}_go)
        {n}_scalar = Gather({starts}, {n}_index)
        {n}_start = Unsqueeze({n}_scalar, first)
        {n}_end = Add({n}_start, {n}_side)
        {n} = Slice({source}, {n}_start, {n}_end, {n}_axis)
        {inner}
        {n}_line = Gather({fades}, {n}_index)
        {n}_shape = Constant<value_ints = {fade_shape}>()
        {n}_fade = Reshape({n}_line, {n}_shape)
        {n}_faded = Mul(edited_{n}, {n}_fade)
        {n}_rest = Sub({n}_length, {n}_end)
        {n}_margins = Concat<axis = 0>({n}_start, {n}_rest)
        {n}_placed = Pad({n}_faded, {n}_margins, , {n}_axis)
        {n}_sum = Add({n}_total, {n}_placed)
    }}>
"""
_COLUMNS = _LOOP.format(
    n="tile",
    source="strip",
    result="edited_strip",
    starts="lefts",
    fades="column_fades",
    axis=3,
    fade_shape=[-1],
    inner="edited_tile = ggl.Edit()",
)
_ROWS = _LOOP.format(
    n="strip",
    source="canvas",
    result="edited_canvas",
    starts="tops",
    fades="row_fades",
    axis=2,
    fade_shape=[-1, 1],
    inner=_COLUMNS,
)
_TILED = f"""
    first = Constant<value_ints = [0]>()
    {", ".join(_PLAN)} = ggl.Plan()
    {_ROWS}
    origin = Constant<value_ints = [0, 0, 0, 0]>()
    extent = Shape(images)
    raw = Slice(edited_canvas, origin, extent)
"""
_MODEL = """
<ir_version: 10, opset_import: ["": {opset}]>
glasses (float[batch, 3, height, width] images) => (float[batch, 3, height, width] edited) {{
    {body}
    black = Constant<value_float = 0.0>()
    white = Constant<value_float = 1.0>()
    edited = Clip(raw, black, white)
}}
"""


class _Call(nn.Module):
    def __init__(self, editor: Editor, function: Callable[..., object]) -> None:
        super().__init__()
        self.editor, self.function = editor, function

    def forward(self, *tensors: Tensor) -> object:
        return self.function(*tensors)


def _no_noise(like: Tensor) -> Tensor:
    raise AssertionError("an editor that draws noise can't be exported")


def _traced(
    call: _Call, inputs: dict[str, Tensor], outputs: Sequence[str], any_size: bool = True
) -> onnx.GraphProto:
    """Its first input may have any size. Its inner names start with that of its first output."""
    free = torch.export.Dim.DYNAMIC
    shapes = [{0: free} for _ in inputs]
    shapes[0] |= {2: free, 3: free} if any_size else {}
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            call.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(tuple(shapes),),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program
    prefix = f"{outputs[0]}/"
    graph = onnx.compose.add_prefix_graph(program.model_proto.graph, prefix)
    ends = {prefix + name: name for name in (*inputs, *outputs)}
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, which name this machine's paths
        node.input[:], node.output[:] = (
            [ends.get(x, x) for x in xs] for xs in (node.input, node.output)
        )
    return graph


def _splice(graph: onnx.GraphProto, parts: dict[str, onnx.GraphProto]) -> None:
    """Put each part in place of the node that bears its name."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _splice(attribute.g, parts)
        if node.domain == "ggl":
            graph.initializer.extend(parts[node.op_type].initializer)
        nodes += parts[node.op_type].node if node.domain == "ggl" else [node]
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )


def _tiled_parts(tiled: Tiled) -> dict[str, onnx.GraphProto]:
    def plan(images: Tensor) -> tuple[Tensor, ...]:
        sides = tiled.sides(*images.shape[2:])
        layout = (x for s in sides for x in (s.start(torch.arange(s.tiles)), s.fades()))
        return padded(images, [side.length for side in sides]), *Whole.of(images), *layout

    def edit(tile: Tensor, thumbnail: Tensor, mean: Tensor) -> Tensor:
        return tiled.editor(tile, Context(_no_noise, whole=Whole(thumbnail, mean)))

    side = tiled.config.tile
    images = torch.rand(2, 3, 5 * side + 1, 7 * side + 3)
    varies = tiled.editor.tile_shape(1, 1) != (side, side)
    tile = images[..., : side + 21 * varies, : side + 37 * varies].contiguous()
    inputs = dict(zip(("tile", "thumbnails", "means"), (tile, *Whole.of(images)), strict=True))
    return {
        "Plan": _traced(_Call(tiled, plan), {"images": images}, _PLAN),
        "Edit": _traced(_Call(tiled, edit), inputs, ["edited_tile"], varies),
    }


def onnx_model(editor: Editor) -> onnx.ModelProto:
    """From `images` to `edited`, both floats [B, 3, H, W] in [0, 1]. `editor` is fp32, on a CPU."""
    if isinstance(editor, Tiled):
        body, parts = _TILED, _tiled_parts(editor)
    else:
        call = _Call(editor, lambda images: editor(images, Context(_no_noise)))
        example = {"images": torch.rand(2, 3, 75, 90)}
        body, parts = "raw = ggl.Edit()", {"Edit": _traced(call, example, ["raw"])}
    model = onnx.parser.parse_model(_MODEL.format(opset=_OPSET, body=body))
    _splice(model.graph, parts)
    return model
