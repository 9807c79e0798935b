"""Residual networks for 224x224 images, with torchvision's parameter names."""

from plait import nn, ops
from plait.core.layout import Shape
from plait.models.compact import padded_conv
from plait.ops.checks import Tensor


class Block(nn.Module):
    """Two 3x3 convolutions or, as a bottleneck, a 3x3 between two 1x1s; and a shortcut."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(shapes)
        for n, shape in enumerate(shapes, 1):
            setattr(self, f"conv{n}", padded_conv(*shape))
            setattr(self, f"bn{n}", nn.BatchNorm(shape[1]))
        self.downsample = None
        if stride > 1 or inputs != self.outputs:
            projection = padded_conv(inputs, self.outputs, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm(self.outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for n in range(1, self.depth + 1):
            y = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(ops.relu(y) if n > 1 else y))
        return ops.relu(y + (x if self.downsample is None else self.downsample(x)))


class Stages(nn.Module):
    """A ResNet without its head. `depths` has the number of blocks in each of the four stages."""

    def __init__(self, channels: int, depths: Shape, bottleneck: bool) -> None:
        self.conv1, self.bn1 = padded_conv(channels, 64, 7, 2), nn.BatchNorm(64)
        inputs = 64
        for stage, depth in enumerate(depths):
            blocks = []
            for n in range(depth):
                blocks.append(Block(inputs, 64 << stage, 2 if stage and not n else 1, bottleneck))
                inputs = blocks[-1].outputs
            setattr(self, f"layer{stage + 1}", nn.Sequential(*blocks))

    def maps(self, x: Tensor) -> list[Tensor]:
        """At a half of the size, a quarter, and so on."""
        found = [ops.relu(self.bn1(self.conv1(x)))]
        x = ops.max_pool(found[0], 3, stride=2, padding=1)
        for stage in range(1, 5):
            found.append(x := getattr(self, f"layer{stage}")(x))
        return found


class ResNet(Stages):
    def __init__(
        self, classes: int, channels: int, size: Shape, depths: Shape, bottleneck: bool = False
    ) -> None:
        super().__init__(channels, depths, bottleneck)
        self.fc = nn.Linear(2048 if bottleneck else 512, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maps(x)[-1]
        return self.fc(ops.reshape(ops.global_avg_pool(x), x.shape[:2]))
