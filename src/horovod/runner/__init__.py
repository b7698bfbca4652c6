from roundel import run

__all__ = ["run"]
