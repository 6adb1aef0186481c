"""Builds of torch, cards and devices that are not at hand, against stand-ins."""

import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import distributed

from sdecast.forecasting.ensemble import batch_size
from sdecast.storage import ranks
from sdecast.training.optimisers import Soap


def test_a_torch_without_distributed_runs_one_process_and_refuses_two(monkeypatch):
    monkeypatch.setattr(ranks, "distributed", mock.Mock(["is_available"], is_available=lambda: False))
    with ranks.joined():
        assert (ranks.rank(), ranks.count(), ranks.on_first(lambda: 7)) == (0, 1, 7)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"no torch\.distributed"), ranks.joined():
        pass


@pytest.mark.parametrize(
    ("has_nccl", "cards", "other_has_a_card", "groups"),
    [(True, 2, True, ["nccl"]), (False, 2, True, []), (True, 1, True, []), (True, 2, False, [])],
)
def test_nccl_is_used_only_if_torch_has_it_and_no_card_is_shared(
    monkeypatch, has_nccl, cards, other_has_a_card, groups
):
    fake = mock.create_autospec(distributed)
    fake.is_initialized.side_effect = lambda: fake.init_process_group.called
    fake.is_nccl_available.return_value = has_nccl
    monkeypatch.setattr(ranks, "distributed", fake)
    monkeypatch.setattr(ranks, "gathered", lambda own: [other_has_a_card, own])
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "2", "LOCAL_RANK": "1"})
    card = {"is_available": lambda: True, "device_count": lambda: cards, "set_device": mock.Mock()}
    with mock.patch.multiple(torch.cuda, **card), ranks.joined():
        card["set_device"].assert_called_once_with(1 % cards)
    assert fake.init_process_group.call_args.args == ("gloo",)
    assert [call.kwargs["backend"] for call in fake.new_group.call_args_list] == groups


def test_an_error_in_one_process_gives_the_other_one_line(weather, tmp_path):
    weather.to_netcdf(tmp_path / "data0.nc")  # The second process finds no data.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    environment |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1", "SDECAST_DEBUG": ""}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "sdecast.train", "--data", f"data{rank}.nc", "--out", "run", "--device", "cpu"],
            cwd=tmp_path,
            env=environment | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        first, second = (process.communicate(timeout=300)[1] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [1, 1] and "Traceback" not in first + second
    assert "Another process of this job has stopped" in first and "data1.nc" in second


class OnApple(torch.Tensor):
    """Like a tensor on an MPS device: it has no float64 until it is moved to the CPU."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, cls) and result.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        return result


def test_soap_takes_the_same_steps_on_a_device_without_float64():
    gradients, results = torch.randn(3, 4, 4), []
    for kind in torch.Tensor, OnApple:
        state = {}
        results.append([Soap._direction(state, gradient.as_subclass(kind)).cpu() for gradient in gradients])
    torch.testing.assert_close(*results)


def test_batches_grow_with_a_cards_memory_up_to_what_a_graph_replays(model, monkeypatch):
    on_a_card = mock.Mock(device=torch.device("cuda:1"), layout=model.layout, blueprint=model.dynamics.blueprint)
    sizes = []
    for gigabytes in 2, 8, 800:
        card = mock.Mock(total_memory=gigabytes * 10**9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", {on_a_card.device: card}.get)
        sizes.append(batch_size(on_a_card))
    assert sizes[1] // 4 == sizes[0] > 1000 and 2**22 < sizes[2] * 2 * 72 < 2**23
