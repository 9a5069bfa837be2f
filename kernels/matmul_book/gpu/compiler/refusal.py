from matmul_book.gpu.compiler.causes import MARKER, Refusal

__all__ = ["MARKER", "Refusal"]
