"""The trained model: predict, save and load, without Lightning or Hydra."""
