from matmul_book.simulator.diagnosis import not_simulated, refuse, refusing

__all__ = ["not_simulated", "refuse", "refusing"]
