"""The ops under torch's compilers and exporters."""

import io

import pytest
import torch
from monai.data import MetaTensor
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*:DeprecationWarning")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(case, dtype):
    first, *rest = case.inputs
    first, *rest = (tensor.detach().requires_grad_() for tensor in (first.to(dtype), *rest))
    sides = [side for shape in case.shapes for side in shape]
    torch.library.opcheck(getattr(torch.ops.monai_convformer, case.op), (first, sides, *rest, "numba"))
    saved = rest if case.op == "deformable_attention" else rest[:1]
    arguments = (case(first, *rest).detach(), first.detach(), sides, *(tensor.detach() for tensor in saved), "numba")
    torch.library.opcheck(getattr(torch.ops.monai_convformer, f"{case.op}_backward"), arguments)


@pytest.mark.parametrize("shapes", [[[4, 5], [2, 3]], [[3, 4, 5]]])
@pytest.mark.parametrize(
    "record", [lambda case: torch.jit.script(case), lambda case: torch.jit.trace(case, case.inputs)]
)
def test_torchscript_holds_only_torchs_own_ops(case, shapes, record):
    case, file = case.resized(shapes), io.BytesIO()
    torch.jit.save(record(case), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "monai_convformer::" not in str(loaded.inlined_graph)
    assert_close(loaded(*case.inputs), case(*case.inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_torchs_own_ops(case, strict):
    program = torch.export.export(case, case.inputs, strict=strict)
    assert "ops.monai_convformer" not in str(program.graph)
    assert_close(program.module()(*case.inputs), case(*case.inputs))


def test_compile_keeps_the_kernels_in_one_graph_for_all_sizes(case):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    function = case.function
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for shapes in [[6, 7, 5], [3, 3, 3]], [[7, 9, 8], [4, 5, 3]]:
        sized = case.resized(shapes)
        actual = sized.results(lambda first, *rest, shapes=shapes: compiled(first, shapes, *rest))
        assert_close(actual, sized.results(), atol=0, rtol=0)
    assert len(graphs) == 1
    assert f"ops.monai_convformer.{case.op}" in graphs[0]


def test_strided_inputs_and_gradients(case):
    def strided(*inputs):
        return case(*(torch.stack([tensor, tensor], -1)[..., 0] for tensor in inputs)).mT.contiguous().mT

    assert_close(case.results(strided), case.results())


def test_meta_tensors(case):
    actual = case.results(lambda first, *rest: case(MetaTensor(first), *rest).as_tensor())
    assert_close(actual, case.results())


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_reference_compiles_to_one_graph(case, deterministic, request):
    expected, case.backend = case.results(), "reference"
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic)
    torch.compiler.reset()
    assert_close(case.results(torch.compile(case, backend="eager", fullgraph=True)), expected, atol=2e-4, rtol=1e-4)
