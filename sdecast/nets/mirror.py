"""The globe's symmetry about the equator, which doubles the weather that a network learns from."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..data.layout import Layout
from ..data.names import identify
from .blueprint import Blueprint
from .conditioning import Conditioning
from .given import Context
from .networks import Conditioned

ODD = ("v", "v10", "v100", "vo", "pv")  # change sign in a mirror


def _signs(layout: Layout) -> Tensor:
    names = [identify(variable.name)[0] for variable in layout.variables for _ in variable.channels]
    return torch.tensor([-1.0 if name in ODD else 1.0 for name in names])


class Mirror(nn.Module):
    """Shows a network the world as it is, or with north and south exchanged and the seasons with them.

    After the usual inputs the network may take `extra` copies of the state's channels. It gives `outputs` copies.
    """

    output_signs: Tensor
    input_signs: Tensor

    def __init__(self, blueprint: Blueprint, extra: int = 0, outputs: int = 1):
        super().__init__()
        signs = _signs(blueprint.layout)
        # In the order of Normaliser.views, Conditioning.time and Given.views.
        inputs = [signs, -signs, signs, signs, torch.tensor([1.0, 1, 1, 1, -1, -1])]
        if blueprint.forcing is not None:
            inputs.append(_signs(blueprint.forcing))
        if blueprint.config.boundary:
            inputs.append(signs)
        inputs.append(signs.repeat(extra))
        self.register_buffer("output_signs", signs.repeat(outputs)[:, None, None], persistent=False)
        self.register_buffer("input_signs", torch.cat(inputs)[:, None, None], persistent=False)

    def around(
        self, network: Conditioned, known: Conditioning, precision: str, context: Context
    ) -> Callable[..., Tensor]:
        """The network for members of which the `flipped` are mirrored. If none are marked, the mean of both ways."""
        flipped = context.flipped
        places = known.place(hidden=context.hidden), known.place(mirrored=True, hidden=context.hidden)

        def back(outputs: Tensor) -> Tensor:
            return outputs.flip(-2) * self.output_signs

        if flipped is not None:
            mask = flipped.view(-1, 1, 1, 1)
            chosen = network.at_place(torch.where(mask, places[1], places[0]), precision)

            def one_way(*inputs: Tensor) -> Tensor:
                x = torch.cat(inputs, 1)
                outputs = chosen(torch.where(mask, x.flip(-2) * self.input_signs, x))
                return torch.where(mask, back(outputs), outputs)

            return one_way
        upright, mirrored = (network.at_place(place, precision) for place in places)
        together = network.at_place(torch.cat(places), precision)

        def both_ways(*inputs: Tensor) -> Tensor:
            x = torch.cat(inputs, 1)
            image = x.flip(-2) * self.input_signs
            if torch.compiler.is_compiling():  # One pass halves a GPU's launches, but would outgrow a CPU's cache.
                direct, reflected = together(torch.cat([x, image])).chunk(2)
            else:
                direct, reflected = upright(x), mirrored(image)
            return (direct + back(reflected)) / 2

        return both_ways
