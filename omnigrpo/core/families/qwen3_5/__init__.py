"""Qwen3.5 and its successors of the same architecture, dense and with experts."""
