"""Networks whose output is a map. For them, `classes` is its number of channels."""

from plait import nn, ops
from plait.models.compact import conv_bn
from plait.ops.checks import Tensor


class Branches(nn.Module):
    """3x3 convolutions with dilations 1, 2 and 3, each activated, side by side."""

    def __init__(
        self, inputs: int, width: int, stride: int = 1, *, transposed: bool = False
    ) -> None:
        layer = nn.ConvTranspose if transposed else nn.Conv
        self.convs = [
            layer(inputs, width, 3, stride=stride, padding=d, dilation=d) for d in (1, 2, 3)
        ]

    def forward(self, x: Tensor) -> Tensor:
        return ops.concat([ops.leaky_relu(conv(x)) for conv in self.convs])


def autoencoder(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """It gives back the size of its input where each side is 1 more than a multiple of 4."""
    return nn.Sequential(
        Branches(channels, 16),
        Branches(48, 16, 2),
        Branches(48, 32, 2),
        Branches(96, 32),
        Branches(96, 16, 2, transposed=True),
        Branches(48, 16, 2, transposed=True),
        nn.Conv(48, classes, 3, padding=1),
    )


class UNet(nn.Module):
    """Four levels down and up, from 32 to 512 channels, with batch norm and padded convolutions."""

    def __init__(self, classes: int, channels: int, size: tuple[int, int]) -> None:
        def pair(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(conv_bn(inputs, outputs), conv_bn(outputs, outputs))

        self.down = [pair(channels, 32), *(pair(width, 2 * width) for width in (32, 64, 128, 256))]
        self.up = [nn.ConvTranspose(2 * width, width, 2, stride=2) for width in (256, 128, 64, 32)]
        self.merge = [pair(2 * width, width) for width in (256, 128, 64, 32)]
        self.head = nn.Conv(32, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, down in enumerate(self.down):
            x = down(ops.max_pool(x, 2) if level else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = up(x)
            # Pooling drops an odd side's last position.
            missing = [
                (0, full - half) for full, half in zip(skip.shape[2:], x.shape[2:], strict=True)
            ]
            x = merge(ops.concat([skip, ops.pad(x, missing)]))
        return self.head(x)
