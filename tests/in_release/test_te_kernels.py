"""The stand-ins for Transformer Engine's kernels that a comparison of the two specs shares."""

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch import optimizers


@pytest.mark.parametrize("is_adamw", [True, False])
def test_fused_adam_is_torchs(is_adamw):
    torch.manual_seed(0)
    fused = torch.nn.Parameter(torch.randn(5))
    plain = torch.nn.Parameter(fused.detach().clone())
    options = {"lr": 0.1, "weight_decay": 0.3, "eps": 0.01}
    both = [
        optimizers.FusedAdam([fused], adam_w_mode=is_adamw, **options),
        (torch.optim.AdamW if is_adamw else torch.optim.Adam)([plain], **options),
    ]
    for _ in range(3):
        fused.grad = torch.randn(5)
        plain.grad = fused.grad.clone()
        for optimizer in both:
            optimizer.step()
    torch.testing.assert_close(fused, plain)


def test_norm_and_scale_of_many_tensors():
    tensors, overflow = [torch.tensor([3.0]), torch.tensor([0.0, 4.0])], torch.zeros(1)
    apply = optimizers.multi_tensor_applier
    assert apply(optimizers.multi_tensor_l2norm, overflow, [tensors], False)[0].tolist() == [5]
    apply(optimizers.multi_tensor_scale, overflow, [tensors, tensors], 0.5)
    assert torch.cat(tensors).tolist() == [1.5, 0, 2]


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_norms_are_torchs(kind, zero_centered):
    torch.manual_seed(0)
    fused = getattr(te, kind)(6, eps=0.1, zero_centered_gamma=zero_centered, device="cpu")
    plain = getattr(torch.nn, kind)(6, eps=0.1)
    for ours, theirs in zip(fused.parameters(), plain.parameters()):
        ours.data = torch.randn(6)
        theirs.data = ours.data + (zero_centered and ours is fused.weight)
    inputs, weights = torch.randn(2, 3, 6, requires_grad=True), torch.randn(2, 3, 6)
    results = []
    for norm in (fused, plain):
        output = norm(inputs)
        results.append(
            [output, *torch.autograd.grad(output, [inputs, *norm.parameters()], weights)]
        )
    torch.testing.assert_close(*results)


def test_tf32_keeps_ten_bits(request):
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    layer = te.Linear(1, 1, bias=False, device="cpu")
    layer.weight.data.fill_(1)
    inputs = torch.tensor([[1 + 2**-10], [1 + 2**-12], [-1 - 2**-10]])
    assert layer(inputs).flatten().tolist() == [1 + 2**-10, 1, -1 - 2**-10]
