import pytest

pytest.importorskip("fastapi", reason="the engine's tests also run on hosts without the server")

from tests.server.process import SMALL_FLAGS, serving


@pytest.fixture(scope="session")
def server(piece_model, tmp_path_factory):
    with serving(piece_model, tmp_path_factory.mktemp("server"), "alias", *SMALL_FLAGS) as running:
        compiled = running.metric("tokenloom:compilations_total")
        yield running
        assert running.metric("tokenloom:compilations_total") == compiled > 0
        assert "Traceback" not in running.log.read_text()
