"""An autoencoder of Compression and Decompression blocks: 784 pixels through 98 numbers."""

from common import DATA, STEPS, arguments, batches, pixels, write_sheet

import plait
from plait import nn, optim

args = arguments("autoencoder", epochs=15)

b = nn.Builder(seed=0)
model = b.Sequential(
    b.Compression(1, (16, 16), 4),  # An even kernel halves a side: 28, 14, 7.
    b.Compression(32, (16, 16), 4),
    b.Output(32, 2, 3, padding=1),  # The code: 2x7x7.
    b.Neutral(2, (16, 16), 3),
    b.Decompression(32, (16, 16), 4),
    b.Decompression(32, (8, 8), 4),
    b.Output(16, 1, 3, padding=1),
)
net = plait.Network(model, loss="mse", optimizer=optim.Adam(4e-3))

test, schedule = pixels(DATA.test), optim.cosine()
with plait.RunLog(args.run, steps=args.epochs * STEPS, overwrite=True) as log:
    for epoch in range(args.epochs):
        net.optimizer.lr_factor = schedule(epoch / args.epochs)
        for x, _ in batches(epoch):
            log.step(net, x, x)
        print(f"epoch {epoch + 1}  test error {log.evaluate(net, test, test).loss:.4f}")

write_sheet(args.out, [test[:14], net.predict(test)[:14]])
