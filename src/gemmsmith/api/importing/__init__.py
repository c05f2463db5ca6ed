"""Readers for other projects' quantized weights. Each returns a QuantizedWeight's arguments."""
