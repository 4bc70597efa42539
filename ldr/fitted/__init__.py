"""The trained model: predict, adapt, save and load, without Lightning or Hydra."""
