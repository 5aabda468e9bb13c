"""`gpuferry.torch.offload_activations`."""

import contextlib
import gc
import weakref

import pytest

import gpuferry
from rig import MIB, assert_same, stall


@pytest.fixture
def place(torch):
    torch.manual_seed(0)
    return str(gpuferry.get_device())


def offload(**settings):
    return gpuferry.torch.offload_activations(**{"min_bytes": 0} | settings)


def gradients(model, x, context, passes=1):
    model.zero_grad()
    with context:
        loss = model(x).float().square().mean()
    for left in reversed(range(passes)):
        loss.backward(retain_graph=left > 0)
    return [each.grad.float().cpu().numpy() for each in model.parameters()]


def assert_all_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same(one, other)


def network(torch, kind, place):
    nn = torch.nn
    if kind == "attention":
        layers = [nn.TransformerEncoderLayer(64, 4, 128, 0, batch_first=True) for _ in range(3)]
        return nn.Sequential(*layers).to(place), torch.randn(8, 32, 64, device=place)
    if kind == "images":
        layers = [
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            nn.ReLU(True),
            nn.Conv2d(8, 8, 3),
            nn.Tanh(),
        ]
        x = torch.randn(4, 3, 32, 32, device=place)
        return nn.Sequential(*layers).to(place), x.to(memory_format=torch.channels_last)
    layers = [each for _ in range(6) for each in (nn.Linear(256, 256), nn.Sigmoid())]
    x = torch.randn(256, 1024, device=place, dtype=torch.bfloat16).T
    return nn.Sequential(*layers).to(place, torch.bfloat16), x


@pytest.mark.parametrize("kind", ["linear", "attention", "images"])
@pytest.mark.parametrize("window_bytes", [0, 256 * MIB])
def test_gradients_are_the_same_bit_for_bit(torch, place, monkeypatch, kind, window_bytes):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, x = network(torch, kind, place)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        for passes in (1, 2):
            expected = gradients(model, x, contextlib.nullcontext(), passes)
            assert_all_same(
                gradients(model, x, offload(window_bytes=window_bytes), passes), expected
            )


def test_beyond_the_pinned_budget_it_goes_on_in_pageable_memory(torch, place, own_device):
    device, (model, x) = own_device(pinned_budget=2 * MIB), network(torch, "linear", place)
    expected = gradients(model, x, contextlib.nullcontext())
    assert_all_same(gradients(model, x, offload(window_bytes=0)), expected)
    assert device.memory_stats().pinned_in_use <= 2 * MIB


def test_activations_leave_the_device_and_parameters_stay(torch, place, own_device):
    device, layer = own_device(), torch.nn.Linear(1024, 1024, device=place)
    x, storages = torch.randn(256, 1024, device=place, requires_grad=True), []
    with offload(window_bytes=0):
        for _ in range(4):
            x = layer(x).tanh()
            storages.append(weakref.ref(x.untyped_storage()))
    assert [each() for each in storages[:-1]] == [None] * 3
    assert device.memory_stats().pinned_in_use == 4 * MIB
    del x
    gc.collect(), device.trim()
    assert device.memory_stats().pinned_in_use == 0


def test_a_change_in_place_is_still_an_error(torch, place):
    with offload():
        y = torch.randn(99, device=place, requires_grad=True).exp()
        y += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("has_one_block", [False, True])
def test_a_step_does_not_get_an_earlier_steps_copy_of_a_refilled_tensor(
    torch, place, has_one_block
):
    def gradient(loss):
        return torch.autograd.grad(loss, weight, retain_graph=True)[0].tolist()

    weight, x = torch.ones(99, device=place, requires_grad=True), torch.zeros(99, device=place)
    context, losses, nothing = offload(window_bytes=0), [], contextlib.nullcontext()
    with context if has_one_block else nothing:
        for step in 1, 2, 3:
            x.data.fill_(step)
            with nothing if has_one_block else context:
                losses.append((weight * x).relu().sum())
            if has_one_block or step == 3:
                assert gradient(losses[-1]) == [step] * 99


def test_a_parameter_that_is_a_result_is_freed(torch, place):
    frozen = torch.nn.Parameter(torch.zeros(9, device=place), requires_grad=False)
    with offload():
        frozen.add_(torch.ones(9, device=place, requires_grad=True)).relu_()
    reference = weakref.ref(frozen)
    del frozen
    gc.collect()
    assert reference() is None


def test_a_parameters_data_may_be_replaced_before_the_backward_pass(torch, place):
    weight = torch.nn.Parameter(torch.ones(3, device=place))
    x = torch.ones(3, device=place, requires_grad=True)
    with offload():
        loss = (weight * x).sum()
    weight.data = 5 * weight.data
    assert torch.autograd.grad(loss, x)[0].tolist() == [5] * 3


def test_second_derivatives_and_checkpoints_work(torch, place):
    from torch.utils.checkpoint import checkpoint

    def second(context):
        with context:
            y = checkpoint(torch.sin, (2 * x).tanh(), use_reentrant=False).exp()
            (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0].cpu().numpy()

    x = torch.randn(999, device=place, requires_grad=True)
    assert_same(second(offload(window_bytes=0)), second(contextlib.nullcontext()))


def test_a_tensor_that_is_saved_before_it_is_written_arrives_whole(torch, place):
    def gradient(context):
        torch.manual_seed(1)
        with context:
            y = torch.nn.functional.rrelu(x + 0, training=True).tanh().tanh().tanh()
        return torch.autograd.grad(y.sum(), x)[0].cpu().numpy()

    x = torch.randn(99_999, device=place, requires_grad=True)
    assert_same(gradient(offload(window_bytes=0)), gradient(contextlib.nullcontext()))


def test_forward_mode_works(torch, place):
    x = torch.randn(999, device=place, requires_grad=True)
    with offload(), torch.autograd.forward_ad.dual_level():
        y = torch.autograd.forward_ad.make_dual(x + 0, torch.ones_like(x)) * x.sin()
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(y).tangent, x.sin())


def test_what_nobody_asks_for_does_not_pile_up_on_the_device(torch, place):
    context, y = offload(window_bytes=8192), torch.rand(1024, device=place, requires_grad=True)
    with context:
        side_outputs = []
        for _ in range(20):
            y = (y + 1) * (y - 1)
            side_outputs.append(y.exp())
    y.sum().backward(retain_graph=True)
    storages = context.pack_hook.__self__._storages.values()
    assert sum(each.on_device is not None for each in storages) <= 6


def test_bad_settings_are_refused(torch):
    with pytest.raises(gpuferry.ArgumentError, match="window_bytes"):
        offload(window_bytes=-1)


@pytest.mark.gpu
@pytest.mark.parametrize("is_on_side_stream", [False, True])
def test_the_host_runs_ahead_of_a_stalled_stream(torch, place, is_on_side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if is_on_side_stream else None):
        model, x = network(torch, "linear", place)
        gradients(model, x + 1, offload(window_bytes=0))
        expected = gradients(model, x, contextlib.nullcontext())
        model.zero_grad()
        end = stall(seconds=0.5)
        with offload(window_bytes=0):
            loss = model(x).float().square().mean()
        loss.backward()
        assert not end.query()
        assert_all_same([each.grad.float().cpu().numpy() for each in model.parameters()], expected)


@pytest.mark.gpu
def test_a_tensor_of_another_stream_outlasts_its_download(torch):
    weight, side = torch.zeros((), device="cuda", requires_grad=True), torch.cuda.Stream()
    for _ in range(3):
        x = torch.ones(16 * MIB, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), offload(window_bytes=0):
            total = (x * weight).sum()
            # These push `x` out of the window, after this thread's own stream has been let go on.
            passed = side.record_event()
            y = total.exp().exp().log().log()
        torch.cuda.current_stream().wait_event(passed)
        del x
        torch.zeros(16 * MIB, device="cuda")
        torch.cuda.synchronize()
        assert torch.autograd.grad(y, weight)[0].item() == pytest.approx(16 * MIB, rel=1e-4)
