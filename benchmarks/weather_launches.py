"""Counts the kernel launches and bytes of one evaluation of a weather model's drift and diffusion, without a GPU.

    python -m benchmarks.weather_launches

Eager torch launches one kernel for each operation that is no view. For torch.compile, the count is that of the nodes
which Inductor's scheduler leaves after fusing by its rules for Triton; no code is generated. Bytes are those of each
launch's inputs and outputs. These are counts, and no timings.
"""

import torch
from torch._inductor import config
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .weather_jobs import untrained

MEMBERS = 64


class Launches(TorchDispatchMode):
    """While it is on, `sdesolve.fields` runs its definitions in torch, as it does on a GPU."""

    count = moved = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view and operation is not torch.ops.aten._unsafe_view.default:
            tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
            self.count += 1
            self.moved += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        return result


def eager(function, *arguments):
    with Launches() as launches:
        function(*arguments)
    return launches.count, launches.moved


def compiled(function, *arguments):
    found = []

    def count(nodes):
        launched = [node for node in nodes if not isinstance(node, NopKernelSchedulerNode)]
        found.extend([len(launched), sum(node.get_read_write_buffers_sizes() for node in launched)])
        raise InterruptedError

    as_on_cuda = {"cpu_backend": "triton", "force_pointwise_cat": True}
    with config.patch(_post_fusion_custom_pass=count, fx_graph_cache=False, **as_on_cuda):
        try:
            torch.compile(function, fullgraph=True, dynamic=False)(*arguments)
        except RuntimeError:
            if not found:
                raise
    return found


@torch.no_grad()
def main():
    print(f"{'one call of h and g':28}{'eager':>8}{'MB':>8}{'compiled':>10}{'MB':>8}")
    for name, variables, preset in ("the default global model", "ab", None), ("paper-era5", "abcde", "paper-era5"):
        dynamics, z, context = untrained("cpu", MEMBERS, variables, preset)
        for layer in dynamics.modules():  # as `sdecast.load` leaves them on CUDA
            if isinstance(layer, torch.nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
        sde, t = dynamics.sde(context), torch.zeros(())
        totals = [map(sum, zip(way(sde.f, t, z), way(sde.g, t, z), strict=True)) for way in (eager, compiled)]
        (launches, moved), (fused, fused_moved) = totals
        print(f"{name:28}{launches:8}{moved / 1e6:8.0f}{fused:10}{fused_moved / 1e6:8.0f}", flush=True)


if __name__ == "__main__":
    main()
