import pytest
import torch

from rollmesh.models import cpu_kernels


def test_a_widened_bfloat16_product_and_its_gradients_are_torchs_own(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_has_only_avx2", lambda: True)
    torch.manual_seed(0)
    inputs = [torch.randn(*shape).bfloat16().requires_grad_() for shape in ((2, 9, 16), (5, 16), (5,))]
    found, expected = cpu_kernels.linear(*inputs), torch.nn.functional.linear(*inputs)
    assert "Widened" in found.grad_fn.name()
    grad = torch.randn_like(found)
    ours, theirs = ([output, *torch.autograd.grad(output, inputs, grad)] for output in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0.01)


@pytest.mark.parametrize("rows", [1, 9, 40])
@pytest.mark.parametrize("weight", [(5, 16), (24, 16)])
def test_a_product_by_onednn_and_its_gradients_are_torchs_own(monkeypatch, rows, weight):
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ((2, rows, 16), weight, weight[:1])]
    found, expected = cpu_kernels.linear(*inputs), torch.nn.functional.linear(*inputs)
    grad = torch.randn_like(found)
    torch.testing.assert_close(*([output, *torch.autograd.grad(output, inputs, grad)] for output in (found, expected)))
    with torch.no_grad():
        assert (alone := cpu_kernels.linear(*inputs)).is_contiguous() and torch.equal(alone, found)
