"""The program that each rank of each entrant runs.

It runs in the peers' environments too, so it keeps to Python 3.9 (Horovod's) and imports a
framework only for entrants that use it (the MPI environments have none).
"""
