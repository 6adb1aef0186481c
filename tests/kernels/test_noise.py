import numpy as np
import pytest
import torch
from scipy import stats

import sdesolve
from sdekernels.ir.philox import philox
from tests.kernels.harness import run
from tests.support import BACKENDS, assert_close, device_of

# (counter, key, result): the known answers that Random123 publishes for Philox4x32-10.
KNOWN = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize("backend", BACKENDS)
def test_philox_matches_its_known_answers(backend):
    columns = torch.tensor([counter + key for counter, key, _ in KNOWN]).T.contiguous()
    words = run(backend, lambda *x: philox(x[:4], x[4] | (x[5] << 32)), *columns)
    assert torch.stack(words, 1).tolist() == [result for *_, result in KNOWN]


def oracle(seed, member, step, size):
    """The documented stream, in Python integers and libm."""
    values = []
    for block in range(-(-size // 4)):
        c, k = [member, step, block, 0], [seed % 2**32, seed >> 32]
        for _ in range(10):
            (hi0, lo0), (hi1, lo1) = divmod(0xD2511F53 * c[0], 2**32), divmod(0xCD9E8D57 * c[2], 2**32)
            c, k = [hi1 ^ c[1] ^ k[0], lo1, hi0 ^ c[3] ^ k[1], lo0], [k[0] + 0x9E3779B9, k[1] + 0xBB67AE85]
            k = [word % 2**32 for word in k]
        for radial, angular in (c[:2], c[2:]):
            radius = np.sqrt(-2 * np.log(((radial >> 1) + 0.5) / 2**31))
            angle = np.pi * ((angular % 2**31 / 2**31 + 0.5) % 1 - 0.5)
            values += [radius * np.cos(angle) * (-1 if angular >> 31 else 1), radius * np.sin(angle)]
    return values[:size]


@pytest.mark.parametrize("size", [1, 3, 7, 8, 70, 1030])
@pytest.mark.parametrize("backend", BACKENDS)
def test_wiener_paths_follow_the_documented_stream(backend, size):
    seed, first, members = 2**63 + 12345, 2**32 - 40, 3 if size > 100 else 37
    options = {"first_member": first, "backend": backend, "device": device_of(backend), "dtype": torch.float64}
    paths = sdesolve.wiener_paths([0, 1, 5], (members, size), seed, **options).cpu()
    expected = torch.tensor([[oracle(seed, first + m, step, size) for m in range(members)] for step in (0, 1)])
    assert not paths[0].any()
    # A float32 logarithm near 1 leaves a small radius only this exact.
    torch.testing.assert_close(paths.diff(dim=0), expected * torch.tensor([1, 2]).view(2, 1, 1), rtol=0, atol=2e-5)


def test_golden_values_pin_the_stream():
    tree = sdesolve.BrownianInterval(0, 2, (1, 2), entropy=7, levy_area_approximation="space-time")
    later = sdesolve.wiener_paths([1.5, 2.5], (1, 2), 7)[1]
    found = torch.cat([sdesolve.wiener_paths([0, 1], (1, 2), 7)[1], later, *tree(0.3, 1.1, return_U=True)])
    golden = [[-0.0002916, -0.304847], [1.4235955, -1.2711861], [1.2851323, -0.1555976], [0.4502137, -0.2186702]]
    assert_close(found, torch.tensor(golden), ulps=8)


def test_normals_are_standard_and_independent():
    z = sdesolve.wiener_paths(range(9), (2**14, 8), 0, dtype=torch.float64).diff(dim=0)
    assert stats.kstest(z.flatten(), "norm").pvalue > 0.01
    assert abs(z.pow(4).mean() - 3) < 4 * (96 / z.numel()) ** 0.5
    for x in (z, z * z):
        by_step_and_component = torch.corrcoef(x.transpose(1, 2).flatten(0, 1)) - torch.eye(64)
        assert by_step_and_component.abs().max() < 5 / 2**7
        assert torch.corrcoef(torch.stack([x[:, 1:].flatten(), x[:, :-1].flatten()]))[0, 1].abs() < 4 / 2**10


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_member_has_the_same_path_in_any_batch_and_with_a_seed_of_its_own(backend):
    def paths(members, seed, **options):
        return sdesolve.wiener_paths(
            [0, 0.5, 2], (members, 2, 3), seed, backend=backend, device=device_of(backend), **options
        )

    whole = paths(50, 4)
    assert torch.equal(paths(7, 4, first_member=30), whole[:, 30:37])
    assert torch.equal(paths(3, [9, 4, -1])[:, 1], whole[:, 0])
    assert_close(paths(50, 4, dtype=torch.float64).float(), whole, ulps=2)


@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (3, 0), 4])
def test_wiener_paths_take_any_shape(shape):
    assert sdesolve.wiener_paths([0, 1], shape).shape == (2, *np.atleast_1d(shape))


def test_wiener_paths_drive_the_solver():
    ts = torch.arange(9) / 8 + 3
    ys = sdesolve.sdeint(
        sdesolve.SDE(lambda t, y: 0, lambda t, y: 1), torch.zeros(5, 3), ts, dt=1 / 8, seed=2, method="euler"
    )
    assert_close(ys, sdesolve.wiener_paths(ts, (5, 3), seed=2), ulps=4)


def test_an_impossible_size_is_refused_at_once():
    with pytest.raises(MemoryError, match="GB"):
        sdesolve.wiener_paths(range(10**5), (10**6, 10**4))
