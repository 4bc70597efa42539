# The arguments of Lightning's EarlyStopping. A run validates about ten times.
early_stopping:
  monitor: val/log_loss
  patience: 3
