"""Where the 3D shapes of a source lie, and their classes."""
