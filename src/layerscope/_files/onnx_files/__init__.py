"""Reads the tensors of ONNX models. No operator is run.

reading.py      opens a model, and finds every tensor in it
parsing.py      parses the file with the onnx library, but leaves large values in it
tensors.py      decodes one tensor: plain, packed, sparse or external
quantised.py    joins quantised weights with their scales and zero points
torch_names.py  finds the names and layouts that PyTorch's exporters changed
"""
