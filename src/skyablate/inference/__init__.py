"""Running a trained model on images and video, in torch or an exported runtime."""
