"""From decoded images to a batch, on the host or on a device."""
