"""A classifier from a Builder, trained by `plait.fit`."""

from common import DATA, arguments, pixels, write_sheet

import plait
from plait import nn, optim

args = arguments("classifier", epochs=12)

b = nn.Builder(activation="relu", pooling="max", seed=0)


def stage(inputs: int, outputs: int) -> nn.Module:
    conv = b.Conv(inputs, outputs, 3, padding=1, bias=False)
    return b.Sequential(conv, b.BatchNorm(outputs), b.Activation())


model = b.Sequential(
    stage(1, 32), b.Pool(2),
    stage(32, 64), b.Residual(stage(64, 64)), b.Pool(2),
    b.Flatten(), b.Dropout(keep=0.7), b.Linear(64 * 7 * 7, 10),
)  # fmt: skip
net = plait.Network(
    model,
    loss=nn.CrossEntropy(label_smoothing=0.1),
    optimizer=optim.AdamW(3e-3, weight_decay=0.1, groups={"*.bias": {"weight_decay": 0}}),
)
schedule = optim.warmup(0.2, then=optim.cosine())
x = DATA.preprocessing(DATA.test.images)


def after_epoch(epoch: plait.Epoch, log: plait.RunLog) -> None:
    log.evaluate(net, x, DATA.test.labels, classes=DATA.classes)
    log.images("first filters", model[0][0].weight.value * 2 + 0.5)
    log.text("epochs", epoch)


settings = {"epochs": args.epochs, "batch_size": 50, "schedule": schedule}
plait.fit(net, DATA, **settings, out=args.run, overwrite=True, after_epoch=after_epoch)

print(f"test accuracy {net.evaluate(x, DATA.test.labels).accuracy:.3f}")
captions = [
    DATA.classes[guess] + ("" if guess == label else f"\nis {DATA.classes[label]}")
    for guess, label in zip(net.predict(x)[:14].argmax(1), DATA.test.labels, strict=False)
]
write_sheet(args.out, [pixels(DATA.test)[:14]], captions)
