"""How each kind of column becomes inputs."""
