# A 1x1 convolution reduces each map of a PAN before it is upsampled, as in YOLOv5.
{}
