"""Networks whose output is a map. For them, `classes` is its number of channels."""

from plait import nn, ops
from plait.core.layout import Shape
from plait.models.compact import conv_bn
from plait.models.resnet import Stages
from plait.ops.checks import Tensor

_WIDTHS = 128, 64, 64, 32, 16


def autoencoder(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """The output has the input's size if each side is 1 more than a multiple of 4."""
    return nn.Sequential(
        nn.Neutral(channels, (16, 16, 16), 3),
        nn.Compression(48, (16, 16, 16), 3),
        nn.Compression(48, (32, 32, 32), 3),
        nn.Neutral(96, (32, 32, 32), 3),
        nn.Decompression(96, (16, 16, 16), 3),
        nn.Decompression(48, (16, 16, 16), 3),
        nn.Output(48, classes, 3, padding=1),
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
            sides = zip(skip.shape[2:], x.shape[2:], strict=True)
            missing = [(0, wanted - found) for wanted, found in sides]
            x = merge(ops.concat([skip, ops.pad(x, missing)]))
        return self.head(x)


class ResNetUNet(Stages):
    """A U-Net on a ResNet, whose parameters keep their names, so that its weights fit.

    The last level also sees the image itself, which keeps the edges of thin things sharp.
    """

    def __init__(
        self, classes: int, channels: int, size: Shape, depths: Shape, bottleneck: bool = False
    ) -> None:
        super().__init__(channels, depths, bottleneck)
        wide = 4 if bottleneck else 1
        skips = (256 * wide, 128 * wide, 64 * wide, 64, _WIDTHS[-1])
        below = (512 * wide, *_WIDTHS[:-1])
        self.detail = conv_bn(channels, _WIDTHS[-1])
        self.up = [nn.Conv(a, b, 1, bias=False) for a, b in zip(below, _WIDTHS, strict=True)]
        self.merge = [conv_bn(a + b, b) for a, b in zip(skips, _WIDTHS, strict=True)]
        self.head = nn.Conv(_WIDTHS[-1], classes, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        *skips, y = self.detail(x), *self.maps(x)
        for up, merge, skip in zip(self.up, self.merge, skips[::-1], strict=True):
            y = merge(ops.concat([skip, ops.resize(up(y), skip.shape[2:])]))
        return self.head(y)
