import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "agent_loop.py"


def test_the_agent_is_refused_then_approved_and_its_log_verifies(tmp_path):
    log = tmp_path / "audit.jsonl"
    shown = subprocess.check_output([sys.executable, EXAMPLE, log], text=True).splitlines()
    assert shown[0] == "python: 245"
    assert "refused: to must be a plain address at example.com" in shown[1]
    assert shown[2:] == [
        "approved tool: send_mail",
        "  arguments: {'to': 'sales@example.com', 'body': 'Open orders: 245'}",
        "send_mail: sent",
    ]
    kinds = [json.loads(line)["kind"] for line in log.read_text().splitlines()]
    assert sorted(kinds) == ["approval", "denial", "run", "start", "tool", "tool", "tool"]
    verify = [sys.executable, "-m", "ringfence", "audit", "verify", log]
    assert subprocess.run(verify).returncode == 0
    log.write_text(log.read_text().replace("sales@", "other@"))
    assert subprocess.run(verify).returncode != 0
