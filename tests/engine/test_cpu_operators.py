import pytest
import torch

from rfs_dist.engine.ops import cpu
from rfs_dist.engine.selection import select_torch_operators

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    not cpu.OneDnnOperators(CPU, torch.float32).is_supported(), reason="needs oneDNN on x86"
)


def test_float16_is_upcast():
    assert type(select_torch_operators(CPU, torch.float16)) is cpu.UpcastOperators


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(0,), (1,), (37,), (3, 11)])
def test_matmuls_are_rounded_once_across_uneven_chunks(dtype, shape, monkeypatch):
    monkeypatch.setattr(cpu, "MAX_UPCAST_ELEMENTS", 16 * 24)
    generator, ops = torch.Generator().manual_seed(0), cpu.UpcastOperators(CPU, dtype)
    # Integers, whose totals float32 holds exactly and half precision does not.
    x, weight, bias = (
        torch.randint(-60, 60, size, generator=generator).to(dtype)
        for size in ((*shape, 24), (41, 24), (41,))
    )
    expected = (x.double() @ weight.double().T + bias.double()).to(dtype)
    assert torch.equal(ops.build_linear(weight, bias)(x), expected)
    with ops.use_optimized_kernels():
        gpt2_style_output = torch.addmm(bias, x.view(-1, 24), weight.T.contiguous())
    assert torch.equal(gpt2_style_output, expected.view(-1, 41))
