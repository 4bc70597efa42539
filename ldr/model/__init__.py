"""The probabilistic model: networks, likelihoods and priors. Depends on torch alone."""
