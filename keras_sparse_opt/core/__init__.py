"""What every other layer builds on: tensors, gradients, checks, causes and facts about Keras."""
