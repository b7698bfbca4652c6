"""The running job as one process sees it: ranks, rendezvous, process sets."""
