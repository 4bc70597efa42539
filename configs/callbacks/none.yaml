# Training runs to its last step.
{}
