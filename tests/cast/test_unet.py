import pytest
import torch
from torch import nn

from sdecast.nets.unet import UNet, WrappedConv


def network(periodic):
    torch.manual_seed(0)
    net = UNet(3, 2, (8, 8, 8), 1, periodic).double()
    nn.init.normal_(net.head.weight)
    return net


def test_wrapped_convolution_equals_torchs_circular_padding():
    ours, theirs = WrappedConv(2, 3, (True, True)), nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular")
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(2, 2, 5, 7)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("periodic", [(True, True), (False, True), (False, False)])
def test_shifts_commute_with_the_network_along_periodic_axes_only(periodic):
    net, x = network(periodic), torch.randn(1, 3, 8, 16, dtype=torch.float64)
    for axis, wraps in zip((-2, -1), periodic, strict=True):
        assert torch.allclose(net(x.roll(4, axis)), net(x).roll(4, axis)) == wraps


@pytest.mark.parametrize("shape", [(2, 2), (3, 5), (73, 9)])
def test_any_grid_size_works_and_members_do_not_mix(shape):
    net, x = network((False, True)), torch.randn(3, 3, *shape, dtype=torch.float64)
    assert net(x).shape == (3, 2, *shape)
    torch.testing.assert_close(net(x)[1:2], net(x[1:2]))


def test_output_grows_no_faster_than_the_input():
    net, x = network((True, True)), torch.randn(1, 3, 8, 8, dtype=torch.float64)
    assert (net(1e8 * x).norm() / net(1e6 * x).norm()).item() == pytest.approx(100, rel=1e-3)
