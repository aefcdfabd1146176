"""ONNX's message classes, loaded without the `onnx` package.

Importing the package costs 0.7 s, nearly all of it to register data types that we never use.
"""

import importlib.util
import runpy
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["AttributeProto", "ModelProto", "TensorProto"]

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, TensorProto
else:
    _package = Path(importlib.util.find_spec("onnx").origin).parent
    _messages = runpy.run_path(str(_package / "onnx_ml_pb2.py"))
    AttributeProto, ModelProto, TensorProto = (_messages[name] for name in __all__)
