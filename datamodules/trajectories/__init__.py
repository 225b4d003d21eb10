"""Robot demonstrations, served as windows of consecutive frames."""
