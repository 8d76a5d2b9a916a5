"""The convolutions of ResNet-18, and PyTorch's three passes of any convolution."""

from dataclasses import dataclass

import torch

Pair = tuple[int, int]
Sizes = tuple[int, int, int, int]


@dataclass(frozen=True)
class Conv:
    input: Sizes
    filter: Sizes
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def numbers(self) -> list[int]:
        return [*self.input, *self.filter, *self.stride, *self.padding, *self.dilation, self.groups]

    @staticmethod
    def of(numbers: list[int]) -> "Conv":
        n, c, h, w, k, g, r, s, u, v, p, q, d, e, groups = numbers
        return Conv((n, c, h, w), (k, g, r, s), (u, v), (p, q), (d, e), groups)

    def forward(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.conv2d(x, w, None, self.stride, self.padding, self.dilation, self.groups)

    def backward(self, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor, which: int) -> torch.Tensor:
        """The gradient of the input if `which` is 0, and of the filter if it is 1."""
        wanted = [which == 0, which == 1, False]
        gradients: list[torch.Tensor] = torch.ops.aten.convolution_backward(
            dy, x, w, None, self.stride, self.padding, self.dilation, False, (0, 0), self.groups, wanted
        )
        return gradients[which]


def resnet18(batch: int) -> list[Conv]:
    """Its eleven distinct shapes, for images of 224 by 224."""

    def layer(channels: int, filters: int, side: int, taps: int, stride: int) -> Conv:
        return Conv((batch, channels, side, side), (filters, channels, taps, taps), (stride, stride), (taps // 2,) * 2)

    layers = [layer(3, 64, 224, 7, 2), layer(64, 64, 56, 3, 1)]
    for channels, side in [(64, 56), (128, 28), (256, 14)]:
        layers += [layer(channels, 2 * channels, side, taps, 2) for taps in (3, 1)]
        layers.append(layer(2 * channels, 2 * channels, side // 2, 3, 1))
    return layers
