"""The book's figures, computed from the kernels' layouts, simulator traces and recorded results."""

from matmul_book.figures.attention import *
from matmul_book.figures.bank_maps import *
from matmul_book.figures.benchmarking import *
from matmul_book.figures.blackwell import *
from matmul_book.figures.causes import *
from matmul_book.figures.choosing import *
from matmul_book.figures.clusters import *
from matmul_book.figures.default_path import *
from matmul_book.figures.epilogue import *
from matmul_book.figures.estimates import *
from matmul_book.figures.figure import Figure as Figure
from matmul_book.figures.formats import *
from matmul_book.figures.fragment_maps import *
from matmul_book.figures.fusion import *
from matmul_book.figures.machine import *
from matmul_book.figures.measured import *
from matmul_book.figures.order import *
from matmul_book.figures.persistent import *
from matmul_book.figures.portable import *
from matmul_book.figures.projects import *
from matmul_book.figures.tiles import *
from matmul_book.figures.timeline import *
from matmul_book.figures.traces import *

__all__ = sorted(name for name, value in globals().items() if callable(value))
