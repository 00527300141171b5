"""Object detection: predict a box and one of `data.classes` for each object in an image."""
