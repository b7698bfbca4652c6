import pytest
from harness import Job


@pytest.fixture(scope="session")
def job():
    """`job(size)`: a running job that tests share, and must leave as they found it."""
    jobs = {}

    def of_size(size):
        if size not in jobs or not jobs[size].alive:
            jobs[size] = Job(size)
        return jobs[size]

    yield of_size
    for running in jobs.values():
        running.close()


@pytest.fixture
def fresh_job():
    """`fresh_job(size, env=...)`: a job of new processes that ends with the test."""
    jobs = []

    def start(size, env=None):
        jobs.append(Job(size, env))
        return jobs[-1]

    yield start
    for running in jobs:
        running.close()
