"""The oracle for ONNX graphs."""
