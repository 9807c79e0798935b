"""The benchmark's networks in PyTorch. Tests load their weights into Plait's, name for name."""

from collections import OrderedDict

from torch import Tensor, nn


class Skip(nn.Sequential):
    """x + body(x)."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(OrderedDict(body=nn.Sequential(*layers)))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def unit(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def small() -> nn.Module:
    features = [unit(1, 32), nn.MaxPool2d(2), unit(32, 64), nn.MaxPool2d(2), nn.Flatten()]
    head = [nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)]
    return nn.Sequential(*features, *head)


def resnet9() -> nn.Module:
    layers = [unit(3, 64)]
    for width in 128, 256, 512:
        layers.append(nn.Sequential(unit(width // 2, width), nn.MaxPool2d(2)))
        if width != 256:
            layers.append(Skip(unit(width, width), unit(width, width)))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def create(name: str) -> nn.Module:
    return {"small": small, "resnet9": resnet9}[name]()
