import json
import re

# It says which call or path failed, and not only how.
NAMES_NO_STEP = r"(sandbox|program): (\[Errno 5\] )?Input/output error(;|$)"


def test_the_program_never_starts_when_any_step_of_confinement_fails(caller, isolation):
    control, *steps = map(json.loads, caller("hobbled", isolation).splitlines())
    assert control == ["nothing", True, "exited"] and len(steps) >= 9
    for step, started, outcome in steps:
        assert not started and outcome.startswith(("Unavailable: ", "SandboxError: ")), step
        assert re.search("Input/output error|bounding set|user namespace", outcome), (step, outcome)
        assert not re.search(NAMES_NO_STEP, outcome), (step, outcome)
