"""The trainer. Each folder imports only those below it.

trust     how far a trained model, and its data, can be believed
loop      `fit`: it draws batches, steps, validates, and tells its observers
log       what `plait monitor` shows
storage   checkpoints, run folders and pretrained weights
use       a trained model's answers for new images
tasks     what the targets are, and how a model is scored on them
step      `Network`: its state, and the plans that change it
"""
