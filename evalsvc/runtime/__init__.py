"""ONNX Runtime sessions and resource meters. Never imports torch."""
