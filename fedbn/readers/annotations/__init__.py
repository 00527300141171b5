"""Reads the bounding boxes of images from YOLO, COCO and Pascal VOC files."""
