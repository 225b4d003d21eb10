"""3D shapes as sets of occupied cells, with partial views to complete."""
