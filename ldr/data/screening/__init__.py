"""What a quick look at the training rows chooses for the model: its grids and its direct inputs."""
