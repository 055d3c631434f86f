import pytest
import torch

from rollmesh.learner.scores import logprobs_and_entropy


def stock(logits, temperatures, rows, tokens):
    distribution = torch.distributions.Categorical(logits=logits.double() / temperatures.double()[:, None])
    return distribution.logits[rows, tokens], distribution.entropy()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["log-probs", "entropy", "both"])
@pytest.mark.parametrize(("count", "terms"), [(1, 0), (3, 9), (128, 128), (300, 700)])
def test_scores_and_their_gradient_are_torchs_own_in_float64(dtype, tolerance, used, count, terms):
    draws = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(count, 7, generator=draws)).to(dtype).requires_grad_()
    temperatures = 0.5 + torch.rand(count, generator=draws)
    rows, tokens = (torch.randint(limit, (terms,), generator=draws) for limit in (count, 7))
    weights = [torch.randn(size, generator=draws) for size in (terms, count)]

    def results(score):
        scores = score(logits, temperatures, rows, tokens)
        (gradient,) = torch.autograd.grad(sum((scores[at] * weights[at]).sum() for at in used), logits)
        return [score.float() for score in scores], gradient

    (found, gradient), (expected, right) = results(logprobs_and_entropy), results(stock)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradient, right, atol=1e-5, rtol=tolerance)


def test_a_token_that_is_ruled_out_adds_nothing():
    logits = torch.tensor([[1.0, -torch.inf, 2.0]], requires_grad=True)
    without = torch.tensor([[1.0, 2.0]], requires_grad=True)
    first = torch.zeros(1, dtype=torch.long)
    sum(logprobs_and_entropy(logits, torch.ones(1), first, first)).backward()
    sum(stock(without, torch.ones(1), first, first)).backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[without.grad[0, 0], 0, without.grad[0, 1]]]))
