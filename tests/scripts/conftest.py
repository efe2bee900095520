from tests.workflows.conftest import private_process  # noqa: F401
