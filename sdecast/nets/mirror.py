"""The globe's symmetry about the equator, which doubles the weather that a network learns from."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..data.layout import Layout
from ..data.names import identify
from .conditioning import Conditioning
from .networks import Conditioned

ODD = ("v", "v10", "v100", "vo", "pv")  # change sign in a mirror


class Mirror(nn.Module):
    """Shows a network the world as it is, or with north and south exchanged and the seasons with them."""

    output_signs: Tensor
    input_signs: Tensor

    def __init__(self, layout: Layout):
        super().__init__()
        names = [identify(variable.name)[0] for variable in layout.variables for _ in variable.channels]
        signs = torch.tensor([-1.0 if name in ODD else 1.0 for name in names])
        # In the order of Normaliser.views and Conditioning.time.
        inputs = torch.cat([signs, -signs, signs, signs, torch.tensor([1.0, 1, 1, 1, -1, -1])])
        self.register_buffer("output_signs", signs[:, None, None], persistent=False)
        self.register_buffer("input_signs", inputs[:, None, None], persistent=False)

    def bound(
        self, network: Conditioned, known: Conditioning, precision: str, flipped: Tensor | None
    ) -> Callable[..., Tensor]:
        """The network for members of which those marked in `flipped` are mirrored. If None, the mean of both ways."""
        places = torch.cat([known.place(), known.place(mirrored=True)])

        def back(outputs: Tensor) -> Tensor:
            return outputs.flip(-2) * self.output_signs

        if flipped is not None:
            chosen, mask = network.bound(places[flipped.long()], precision), flipped.view(-1, 1, 1, 1)

            def one_way(*inputs: Tensor) -> Tensor:
                x = torch.cat(inputs, 1)
                outputs = chosen(torch.where(mask, x.flip(-2) * self.input_signs, x))
                return torch.where(mask, back(outputs), outputs)

            return one_way
        upright, mirrored = (network.bound(place, precision) for place in places.split(1))

        def both_ways(*inputs: Tensor) -> Tensor:
            x = torch.cat(inputs, 1)
            return (upright(x) + back(mirrored(x.flip(-2) * self.input_signs))) / 2

        return both_ways
