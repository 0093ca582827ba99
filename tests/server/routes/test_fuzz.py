from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings


@pytest.mark.slow
def test_no_request_made_from_the_openapi_schema_is_a_server_error(server):
    schema, statuses = schemathesis.openapi.from_url(f"{server.url}/openapi.json"), Counter()
    for operation in schema.get_all_operations():
        for mode in schemathesis.GenerationMode if operation.ok().body else ["positive"]:

            @given(operation.ok().as_strategy(schemathesis.GenerationMode(mode)))
            @settings(max_examples=15, phases=[Phase.generate], suppress_health_check=HealthCheck)
            def send(case):
                if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                    case.body["model"] = "m"  # or nearly all would end at a 404
                reply = case.call()
                assert reply.status_code < 500, case.as_curl_command()
                statuses[case.method, reply.status_code] += 1

            send()
    assert statuses["POST", 200]
    assert statuses["POST", 400]
