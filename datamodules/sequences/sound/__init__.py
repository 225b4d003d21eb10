"""Signal processing: log-mel features, and augmentation."""
