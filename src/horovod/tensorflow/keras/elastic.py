from horovod._unreleased import refusal

raise ImportError(refusal(__name__), name=__name__)
