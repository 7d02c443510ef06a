import pytest


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    from scripted_model import save_scripted_model

    return save_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def server(scripted):
    from running_server import serve

    with serve(scripted, "--cache-tokens", 32768) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.client() as made:
        yield made


@pytest.fixture(scope="session")
def engine(scripted):
    """The same model in this process, which tells what the server must say."""
    import everkernel
    from everkernel.text import Engine

    with Engine.load(scripted, runtime=everkernel.Runtime(device="cpu"), cache_tokens=8192) as loaded:
        yield loaded
