import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, settings
from schemathesis.checks import not_a_server_error


@pytest.fixture
def api(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    schema.config.phases.update(phases=["fuzzing"])
    return schema


schema = schemathesis.pytest.from_fixture("api")


@schema.parametrize()
@settings(max_examples=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
def test_no_generated_request_is_a_server_error(case):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "m"  # or nearly all would end at a 404
    case.call_and_validate(checks=[not_a_server_error])
