"""How each kind of agent chooses actions. Never imports torch or ONNX Runtime."""
