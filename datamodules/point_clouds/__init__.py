"""3D shapes as a fixed number of points."""
