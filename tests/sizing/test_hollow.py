import torch

from rollmesh.sizing.hollow import hollow

MIB = 2**20


def peak(ledger, section, without=()):
    return max(held for (own, *_), held in ledger.peaks(without).items() if own == section) // MIB


def test_the_ledger_follows_results_views_frees_and_resizes():
    with hollow() as ledger:
        kept = torch.ones(1024, 1024)
        doubled = kept.t() * 2
        doubled += 1
        del doubled
        ledger.begin("later")
        half = kept.bfloat16()
        ledger.begin("resized")
        half.untyped_storage().resize_(0)
        half.untyped_storage().resize_(8 * MIB)
        number = ledger.enter(kept.untyped_storage(), "")
    assert [peak(ledger, section) for section in ("start", "later", "resized")] == [8, 6, 12]
    assert peak(ledger, "later", {number}) == 2


def test_a_backward_pass_holds_what_the_forward_pass_saved():
    with hollow() as ledger:
        x = torch.ones(1024, 1024, requires_grad=True)
        loss = x.exp().exp().sum()
        ledger.begin("saved")
        loss.backward()
        ledger.begin("after")
    assert (peak(ledger, "saved"), peak(ledger, "after")) == (16, 8)


def test_indices_and_small_tensors_are_computed_and_large_products_are_not():
    with hollow():
        places = (torch.arange(100_000) % 7 == 0).nonzero()
        small = torch.tensor([1.0, 2.0]) * 3
        total = (torch.ones(512, 512) @ torch.ones(512, 512)).sum()
    assert (len(places), small.tolist(), total.item()) == (14286, [3, 6], 0)
