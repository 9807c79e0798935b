"""How far a trained model can be trusted: its scores, its data's labels, and its reasons."""
