"""AlexNet, VGG-16 and MobileNetV2. The last two have torchvision's parameter names."""

from plait import nn, ops
from plait.models.compact import padded_conv
from plait.ops.checks import Tensor

# MobileNetV2's stages after the first: channels, number of blocks, and the first block's stride.
_STAGES = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)


class Classifier(nn.Module):
    """Features, averaged down to `side` x `side`, and then a classifier."""

    def __init__(self, features: list[nn.Module], side: int, classifier: list[nn.Module]) -> None:
        self.features, self.side = nn.Sequential(*features), side
        self.classifier = nn.Sequential(*classifier)

    def forward(self, x: Tensor) -> Tensor:
        x = self.features(x)
        if x.shape[2:] != (self.side, self.side):
            x = ops.global_avg_pool(x) if self.side == 1 else ops.adaptive_avg_pool(x, self.side)
        return self.classifier(ops.reshape(x, (x.shape[0], x.shape[1] * self.side**2)))


def alexnet(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """The original form, with two groups and local response normalisation."""
    features = 256
    for side in size:
        side = (side - 11) // 4 + 1
        for _ in range(3):
            side = (side - 3) // 2 + 1
        features *= side
    return nn.Sequential(
        nn.Conv(channels, 96, 11, stride=4), nn.ReLU(), nn.LRN(), nn.MaxPool(3, stride=2),
        nn.Conv(96, 256, 5, padding=2, groups=2), nn.ReLU(), nn.LRN(), nn.MaxPool(3, stride=2),
        nn.Conv(256, 384, 3, padding=1), nn.ReLU(),
        nn.Conv(384, 384, 3, padding=1, groups=2), nn.ReLU(),
        nn.Conv(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool(3, stride=2),
        nn.Flatten(),
        nn.Dropout(keep=0.5), nn.Linear(features, 4096), nn.ReLU(),
        nn.Dropout(keep=0.5), nn.Linear(4096, 4096), nn.ReLU(),
        nn.Linear(4096, classes),
    )  # fmt: skip


def vgg16(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    features: list[nn.Module] = []
    for width, depth in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(depth):
            features += [nn.Conv(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        features.append(nn.MaxPool(2))
    head: list[nn.Module] = []
    for inputs in 512 * 7 * 7, 4096:
        head += [nn.Linear(inputs, 4096), nn.ReLU(), nn.Dropout(keep=0.5)]
    return Classifier(features, 7, [*head, nn.Linear(4096, classes)])


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = padded_conv(inputs, outputs, kernel, stride, groups)
    return nn.Sequential(conv, nn.BatchNorm(outputs), nn.ClippedReLU())


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        width = inputs * expansion
        self.conv = nn.Sequential(
            *([_unit(inputs, width, 1)] if expansion > 1 else []),
            _unit(width, width, 3, stride, groups=width),
            nn.Conv(width, outputs, 1, bias=False),
            nn.BatchNorm(outputs),
        )
        self.adds_input = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + x if self.adds_input else self.conv(x)


def mobilenet_v2(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """The head's dropout is off; `model.classifier[0].keep = 0.8` gives the usual recipe."""
    features, inputs = [_unit(channels, 32, 3, 2), InvertedResidual(32, 16, 1, 1)], 16
    for outputs, depth, stride in _STAGES:
        for n in range(depth):
            features.append(InvertedResidual(inputs, outputs, 1 if n else stride, 6))
            inputs = outputs
    head = [nn.Dropout(keep=1.0), nn.Linear(1280, classes)]
    return Classifier([*features, _unit(inputs, 1280, 1)], 1, head)
