"""Files that hold a whole computation, each of which is played as an ONNX graph."""
