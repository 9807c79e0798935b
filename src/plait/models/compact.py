"""Networks for small images."""

from plait import nn


def padded_conv(inputs: int, width: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv:
    """It has no bias, since a batch norm follows."""
    padding = kernel // 2
    return nn.Conv(inputs, width, kernel, stride=stride, padding=padding, groups=groups, bias=False)


def conv_bn(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(padded_conv(inputs, outputs, 3), nn.BatchNorm(outputs), nn.ReLU())


def small(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """Two convolutions and two fully connected layers."""
    features = 64 * (size[0] // 4) * (size[1] // 4)
    return nn.Sequential(
        conv_bn(channels, 32), nn.MaxPool(2),
        conv_bn(32, 64), nn.MaxPool(2),
        nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Dropout(keep=0.75),
        nn.Linear(128, classes),
    )  # fmt: skip


def resnet9(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """Eight convolutions, two pairs of them residual, and one fully connected layer."""

    def halving(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(conv_bn(inputs, outputs), nn.MaxPool(2))

    def residual(width: int) -> nn.Module:
        return nn.Residual(nn.Sequential(conv_bn(width, width), conv_bn(width, width)))

    return nn.Sequential(
        conv_bn(channels, 64),
        halving(64, 128), residual(128),
        halving(128, 256),
        halving(256, 512), residual(512),
        nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(512, classes),
    )  # fmt: skip
