"""Real sandboxes, with caller, guest and proxy all on a Python that has only what macOS has."""

import sys

import pytest

START = """
    import os, sys, time, ringfence
    from pathlib import Path
    from ringfence import Policy, Sandbox
    assert sys.platform == "darwin" and not hasattr(os, "O_PATH")

    def is_gone(pid):
        from ringfence.platform import darwin
        for _ in range(300):
            if not (found := darwin.process(pid)) or found.ended:
                return True
            time.sleep(0.01)
"""
BASIC = 'policy = Policy(backend="basic")'
# The stand-in for sandbox-exec could pass no probe.
SEATBELT = """
    from ringfence.backends import admission
    admission.on_trial = "seatbelt"
    policy = Policy(backend="seatbelt", non_root=os.geteuid() != 0)
"""
DAEMON = '''
    DAEMON = """if 1:
        import os, time
        if not os.fork():
            os.setsid()
            if pid := os.fork():
                print(pid)
            else:
                os.closerange(0, 3)
                time.sleep(30)
            os._exit(0)
        os.wait()
    """
'''
both = pytest.mark.parametrize("policy", [BASIC, SEATBELT], ids=["basic", "seatbelt"])


@both
@pytest.mark.timing
def test_every_way_to_run_works(on_mac, policy):
    on_mac(START, policy, """
        assert ringfence.run("sort", policy, stdin="b\\na\\n").stdout == "a\\nb\\n"
        seen = ringfence.run_code("import os, sys; print(sys.platform, hasattr(os, 'O_PATH')); exit(3)", policy)
        assert (seen.stdout, seen.exit_code) == ("darwin False\\n", 3), seen
        Path("project/a").mkdir(parents=True)
        Path("project/a/old").write_text("old")
        Path("project/link").symlink_to("a/old")
        gate = ringfence.Gate()

        @gate.tool()
        def double(n: int) -> int:
            return 2 * n

        with Sandbox(policy, workspace="project", grant=gate.grant(["double"]), audit="log") as box:
            box.shell("cd a; X=1")
            assert box.shell("echo $X; ls").stdout.split() == ["1", "old"]
            box.run_cell("from ringfence_tools import double; x = 21")
            assert box.run_cell("double(n=x)").value == "42"
            assert box.shell("sleep 30", timeout=0.3).reason == "timeout"
            assert box.shell("echo $X").stdout.strip() == "1"
            box.files.write("big", big := os.urandom(3 << 20))
            assert box.files.read("big") == big
            box.run("rm a/old big; echo new > new; ln -sf new link").check()
            assert {c.path: c.kind for c in box.changes()} == {"a/old": "deleted", "new": "added", "link": "modified"}
            assert "+new" in box.diff()
            box.commit()
        assert Path("project/link").read_text() == "new\\n"
        assert Path("log").read_text().count("\\n") > 5
    """)  # fmt: skip


@both
@pytest.mark.timing
def test_the_monitor_holds_each_limit(on_mac, policy):
    on_mac(START, policy, """
        def reason(code, **fields):
            return ringfence.run_code("import os, time\\n" + code, policy, **fields).reason

        for code, enough, little, why in [
            ("while time.process_time() < 1: pass", {}, {"cpu_time": 0.4}, "cpu"),
            ("held = b'x' * (100 << 20); time.sleep(1)", {}, {"memory": "64MiB"}, "memory"),
            ("os.system('for n in 1 2 3 4 5 6 7 8 9; do sleep 1 & done; wait')", {}, {"processes": 5}, "processes"),
            ("import tempfile; fs = [tempfile.TemporaryFile(buffering=0) for _ in range(16)]\\n"
             "for f in fs: f.write(bytes(1 << 20))\\n"
             "end = time.monotonic() + 1.5\\nwhile time.monotonic() < end: pass", {}, {"disk": "4MiB"}, "disk"),
        ]:
            assert (reason(code, **enough), reason(code, **little)) == ("exited", why), why
    """)  # fmt: skip


@both
@pytest.mark.timing
def test_a_timeout_ends_its_own_orphans_and_no_others(on_mac, policy):
    on_mac(START, policy, """
        with Sandbox(policy) as box:
            other = int(box.run("sleep 30 >/dev/null 2>&1 & echo $!").stdout)
            own = int(box.run("(sleep 30 & echo $!); sleep 30", timeout=1).stdout)
            assert is_gone(own)
            os.kill(other, 0)
        assert is_gone(other)
    """)  # fmt: skip


def test_the_mark_finds_a_daemon_even_after_the_guest_is_killed(on_mac):
    on_mac(START, SEATBELT, DAEMON, """
        assert is_gone(int(ringfence.run_code(DAEMON, policy).stdout))
        with Sandbox(policy) as bystander:
            spared = int(bystander.run_code(DAEMON).stdout)
            for attack in ("KILL", "STOP"):
                with Sandbox(policy) as box:
                    daemon = int(box.run_code(DAEMON).stdout)
                    try:
                        box.run(f"kill -{attack} $PPID; sleep 30", timeout=20)
                    except ringfence.SandboxError:
                        pass
                    assert is_gone(daemon), attack
            os.kill(spared, 0)
        assert is_gone(spared)
    """)  # fmt: skip


def test_the_proxy_serves_only_its_own_sandbox(on_mac):
    on_mac(START, SEATBELT, """
        import http.server, subprocess, threading

        class Echo(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                heard.append(str(self.headers))
                self.send_response(200)
                self.end_headers()

        heard, server = [], http.server.HTTPServer(("127.0.0.1", 0), Echo)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"listed.example.com:{server.server_port}"
        policy = policy.replace(
            allow_hosts=[site], pin_hosts={"listed.example.com": "127.0.0.1"},
            secrets={"KEY": ringfence.Secret("listed.example.com", "the-real-value")},
        )
        events = []
        with Sandbox(policy, on_event=events.append) as box, Sandbox(policy) as other:
            ours, theirs = (b.run("echo $https_proxy").stdout.strip()[7:].split("@") for b in (box, other))
            for scheme, flags in (("http", []), ("http", ["-p"]), ("socks5h", [])):
                for login in (f"{ours[0]}@", f"{theirs[0]}@", "box:@", ""):
                    before = len(heard)
                    subprocess.run(["curl", "-sm5", *flags, "-x", f"{scheme}://{login}{ours[1]}", site])
                    assert (len(heard) > before) == (login == f"{ours[0]}@"), (scheme, flags, login)
            assert not box.run(f'curl -fs -H "Key: $KEY" {site}').check().denials
            assert "the-real-value" in heard[-1] and "Proxy-Auth" not in "".join(heard)
            assert not [event for event in events if event.kind == "denial"]
            refused = box.run("curl -fs unlisted.example.com")
            assert not refused.ok and refused.denials[0].target == "unlisted.example.com:80"
    """)  # fmt: skip


def test_what_macos_lacks_is_refused_by_name(on_mac):
    on_mac(START, SEATBELT, """
        result = ringfence.run("ulimit -s", policy, stack="2MiB")
        assert result.stdout == "2048\\n" and result.enforced["seccomp"] == "not applicable"
        assert ringfence.run("true", policy, backend="auto").backend == "seatbelt"
        for field, value in {"seccomp": "default", "drop_capabilities": True, "explain": True, "devices": ["gpu"]}.items():
            try:
                ringfence.run("true", policy, **{field: value})
            except ringfence.Unavailable as error:
                assert str(error).startswith(f"{field}: "), error
            else:
                raise AssertionError(field)
    """)  # fmt: skip


@pytest.mark.skipif(sys.platform == "darwin", reason="the real sandbox-exec confines")
def test_nothing_runs_where_the_probes_fail(on_mac, tmp_path):
    said = on_mac(START, """
        from ringfence import state
        try:
            ringfence.run(["touch", os.path.abspath("ran")], backend="seatbelt", non_root=False)
        except ringfence.Unavailable as error:
            print(error)
        assert not os.listdir(state.state_folder("seatbelt"))
    """)  # fmt: skip
    assert "confinement probes did not pass" in said and "files.read: the action succeeded" in said
    assert not (tmp_path / "ran").exists()


def test_a_pass_is_kept_for_one_build_and_version(on_mac):
    on_mac(START, """
        os.environ["XDG_STATE_HOME"] = os.path.abspath("state")
        from ringfence.backends import admission as shared
        from ringfence.backends.seatbelt import admission

        def probes_again():
            probed = []
            shared._admitted, shared._probe = set(), lambda *_: probed.append(1) or ""
            assert not admission.problem()
            return bool(probed)

        assert probes_again() and not probes_again()
        ringfence.__version__ += "1"
        assert probes_again() and not probes_again()
        admission._VERSION_FILE = "build"
        Path("build").write_text("25A1")
        assert probes_again() and not probes_again()
        os.chmod("state/ringfence/seatbelt", 0o777)
        assert probes_again()
    """)  # fmt: skip


def test_the_command_line_works(on_mac, tmp_path):
    (tmp_path / "project").mkdir()
    said = on_mac("""
        import subprocess, sys
        for words in ("run --backend basic --audit ../log -- touch made", "commit", "audit verify ../log", "doctor --help"):
            subprocess.run([sys.executable, "-m", "ringfence", *words.split()], cwd="project", check=True, stdin=subprocess.DEVNULL)
    """)  # fmt: skip
    assert (tmp_path / "project/made").exists(), said
