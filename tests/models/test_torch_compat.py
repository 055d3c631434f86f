import pytest
import torch

from rollmesh.models.torch_compat import onednn_linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_multiplies_by_the_transpose():
    draws = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 5, 8, generator=draws), torch.randn(3, 8, generator=draws)
    torch.testing.assert_close(onednn_linear(x, weight), x @ weight.T)
