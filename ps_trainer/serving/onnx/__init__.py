"""A whole dump as one ONNX graph: its transforms, its tables and its net."""
