import pytest
import torch

from rollmesh.models import torch_compat
from rollmesh.models.torch_compat import onednn_linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_multiplies_by_the_transpose():
    draws = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 5, 8, generator=draws), torch.randn(3, 8, generator=draws)
    torch.testing.assert_close(onednn_linear(x, weight), x @ weight.T)


def test_a_dispatch_mode_learns_what_each_operation_does():
    seen = []

    class Watching(torch_compat.DispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append((torch_compat.is_in_place(operation), torch_compat.has_result(operation)))
            return operation(*torch_compat.unflatten(*torch_compat.flatten(args)))

    tensor = torch.ones(2)
    with Watching():
        tensor.neg()
        tensor.neg_()
        torch._foreach_neg_([tensor])
    assert seen == [(False, True), (True, True), (True, False)]


def test_fake_tensors_are_told_from_real_ones():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        assert torch_compat.is_symbolic()
    assert not torch_compat.is_symbolic()
