"""LightningCLI configs, found by name: `feedline fit --config cifar10`."""
