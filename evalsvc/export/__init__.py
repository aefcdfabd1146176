"""An agent as an ONNX model, and its parity with the reference."""
