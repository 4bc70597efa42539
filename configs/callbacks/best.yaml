# The arguments of Lightning's ModelCheckpoint, which writes kept-checkpoints/best.ckpt.
best:
  monitor: val/log_loss
