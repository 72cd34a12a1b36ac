"""Exporting a detector to ONNX or OpenVINO, in float32 or INT8."""
