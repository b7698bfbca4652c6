from roundel.runtime.rendezvous import get_env_rank_and_size

__all__ = ["get_env_rank_and_size"]
