"""From a step's samples to its batch in the training loop: workers, devices and loaders."""
