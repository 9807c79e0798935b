"""One encoder whose code is split between two decoders.

One redraws the input. The other draws its class, counted from 1, as a Roman numeral: a softmax at
each pixel chooses between paper and ink.
"""

import numpy as np
from common import DATA, STEPS, arguments, batches, pixels, write_sheet
from PIL import Image, ImageDraw

import plait
from plait import nn, ops, optim

args = arguments("two_decoders", epochs=15)


def numeral(text: str) -> np.ndarray:
    image = Image.new("1", (28, 28))
    size = 22 if len(text) < 3 else 16
    ImageDraw.Draw(image).text((14, 14), text, 1, anchor="mm", font_size=size)
    return np.asarray(image).astype(np.int64)


NAMES = ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X"]
NUMERALS = np.stack([numeral(name) for name in NAMES])

b = nn.Builder(seed=0)


def decoder(code: int, outputs: int) -> nn.Module:
    return b.Sequential(
        b.Linear(code, 32 * 7 * 7), b.Activation(), b.Reshape((32, 7, 7)),
        b.Decompression(32, (16, 16), 4), b.Decompression(32, (8, 8), 4),
        b.Output(16, outputs, 3, padding=1),
    )  # fmt: skip


model = b.Sequential(
    b.Compression(1, (16, 16), 3), b.BatchNorm(32),
    b.Compression(32, (32, 32), 3), b.BatchNorm(64),
    b.Flatten(), b.Dropout(keep=0.8), b.Linear(64 * 7 * 7, 64),
    b.Split((48, 16)),
    b.Parallel(decoder(48, 1), decoder(16, 2)),
)  # fmt: skip
net = plait.Network(model, loss=("mse", "cross_entropy"), optimizer=optim.Adam(2e-3))

test, schedule = pixels(DATA.test), optim.cosine()
log = plait.RunLog(args.run, steps=args.epochs * STEPS, overwrite=True)
for epoch in range(args.epochs):
    net.optimizer.lr_factor = schedule(epoch / args.epochs)
    for x, labels in batches(epoch):
        log.step(net, x, (x, NUMERALS[labels]))
    log.evaluate(net, test, (test, NUMERALS[DATA.test.labels]))
    print(f"epoch {epoch + 1}  image error {net.losses[0]:.4f}  numeral loss {net.losses[1]:.4f}")
    log.scalar("test losses: image", net.losses[0])
    log.scalar("test losses: numeral", net.losses[1])
log.close()

images, logits = net.predict(test)
ink = ops.softmax(logits)[:, 1]
nearest = np.square(ink[:, None] - NUMERALS).sum((2, 3)).argmin(1)
print(f"right numerals {np.mean(nearest == DATA.test.labels):.3f}")
captions = [f"{DATA.classes[label]}\n{NAMES[label]}" for label in DATA.test.labels[:14]]
write_sheet(args.out, [test[:14], images[:14], ink[:14]], captions)
