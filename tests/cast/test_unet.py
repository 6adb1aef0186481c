import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sdecast.nets.paper import PaperUNet
from sdecast.nets.precision import PRECISIONS, run
from sdecast.nets.unet import UNet, WrappedConv

both_networks = pytest.mark.parametrize("kind", [UNet, PaperUNet])


def network(periodic, kind=UNet, widths=(8, 8, 8)):
    torch.manual_seed(0)
    net = kind(3, 2, widths, 1, periodic).double()
    nn.init.normal_(net.head.weight)
    return net


def test_wrapped_convolution_equals_torchs_circular_padding():
    ours, theirs = WrappedConv(2, 3, (True, True)), nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular")
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(2, 2, 5, 7)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("periodic", [(True, True), (False, True), (False, False)])
@both_networks
def test_shifts_commute_with_the_network_along_periodic_axes_only(kind, periodic):
    net, x = network(periodic, kind), torch.randn(1, 3, 8, 16, dtype=torch.float64)
    for axis, wraps in zip((-2, -1), periodic, strict=True):
        assert torch.allclose(net(x.roll(4, axis)), net(x).roll(4, axis)) == wraps


@pytest.mark.parametrize("shape", [(2, 2), (3, 5), (73, 9)])
@both_networks
def test_any_grid_size_works_and_members_do_not_mix(kind, shape):
    net, x = network((False, True), kind, (8, 12, 10)), torch.randn(3, 3, *shape, dtype=torch.float64)
    assert net(x).shape == (3, 2, *shape)
    torch.testing.assert_close(net(x)[1:2], net(x[1:2]))


def test_output_grows_no_faster_than_the_input():
    net, x = network((True, True)), torch.randn(1, 3, 8, 8, dtype=torch.float64)
    assert (net(1e8 * x).norm() / net(1e6 * x).norm()).item() == pytest.approx(100, rel=1e-3)


@both_networks
def test_a_network_starts_as_zero_and_adds_its_context_after_the_stem(kind):
    x, context = torch.randn(2, 3, 8, 8).double(), torch.randn(1, 8, 1, 1).double()
    assert not kind(3, 2, (8, 8), 1, (True, True)).double()(x).any()
    net = network((True, True), kind)
    conditioned = net(x, context.expand(1, 8, 8, 8))
    net.stem.bias.data += context.flatten()
    torch.testing.assert_close(conditioned, net(x))


def test_the_papers_network_has_its_published_size_and_cost():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        net = PaperUNet(17, 5, (64, 64, 64), 4, (False, True))
        net(torch.empty(1, 17, 32, 64))
    assert sum(parameter.numel() for parameter in net.parameters()) == pytest.approx(3.55e6, rel=0.1)
    assert counter.get_total_flops() == pytest.approx(5.7e9, rel=0.1)


@both_networks
def test_float32_outputs_and_gradients_agree_with_float64(kind):
    net, x = network((False, True), kind, (16, 32)), torch.randn(2, 3, 16, 32)

    def output_and_gradients(dtype):
        out = net.to(dtype)(x.to(dtype))
        return out.detach(), torch.cat([g.flatten() for g in torch.autograd.grad(out.square().sum(), net.parameters())])

    exact = output_and_gradients(torch.float64)
    for ours, theirs in zip(output_and_gradients(torch.float32), exact, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
    with torch.no_grad():
        assert (net(x[1:]) - exact[0][1:]).norm() < 1e-5 * exact[0][1:].norm()


@both_networks
def test_bfloat16_stays_inside_the_network(kind):
    net, x = network((False, True), kind).float(), torch.randn(2, 3, 8, 8)
    exact, rough = (run(net, x, None, precision) for precision in PRECISIONS)
    assert rough.dtype == torch.float32
    assert 0 < (rough - exact).norm() < 0.03 * exact.norm()
    with pytest.raises(ValueError, match="precision is 'half'"):
        run(net, x, None, "half")
