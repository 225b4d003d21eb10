"""Images with objects: boxes, instance masks and keypoints."""
