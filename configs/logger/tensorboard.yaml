# Curves, figures and the hparams table, in the run's tensorboard/.
tensorboard: {}
