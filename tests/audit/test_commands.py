"""Credentials that only their place in a command gives away."""

import json
import random
import shlex

import pytest

from ringfence.audit import commands
from ringfence.audit.passwords import MARKER

# `@` is the secret.
SECRET = """
curl -u me:@ https://example.com
curl -sSfLu me:@ https://example.com
curl -ume:@
curl -u @: https://example.com
/usr/bin/curl https://example.com --user me:@
curl --user=me:@
curl --proxy-user me:@
curl -U me:@
curl -b session=@
curl --oauth2-bearer @
curl -H Cookie:_session=@ https://example.com
curl -H cookie:_@
curl -HCookie:_@
curl -H X-Api-Key:_@ https://example.com
curl -H x-api-key:@
curl -H Authorization:_Basic_@
curl -H PRIVATE-TOKEN:_@
wget --header=X-Auth-Token:_@
git -c http.extraHeader=Authorization:_Bearer_@ fetch
http -a me:@ example.com
http example.com X-Api-Key:@
mysql -uphil -p@ shop
mysqldump -Bp@ shop
sudo -u db docker exec -it db mariadb -p@
find . -exec mysql -p@ {} +
sshpass -p @ ssh -p 22 example.com
sshpass -p@ scp -pr a example.com:
mongosh -u me -p @
redis-cli -h example.com -a @ ping
docker login -u me -p @ example.com
ldapsearch -x -w @
sqlcmd -U me -P @
smbclient -U me%@ //example.com/share
openssl rsa -passin pass:@ -key a
unzip -P @ a.zip
7z x -p@ a.7z
htpasswd -bc users me @
keytool -storepass @
npm config set //example.com/:_authToken @
""".strip().split("\n")
HARMLESS = """
mkdir -p a/b && sort -u names && cp -pr a b
mkdir -p mysql -pv; find /var/lib/mysql -print
mysql -uphil -P3306 -p shop
mysql -e 'select 1' | tar -pxf -
ssh -p 22 example.com; python -u a.py; id -u
docker run --name mongo -p 27017:27017 mongo
curl -u me -b jar.txt -H 'Accept: text/plain' -o out https://example.com
curl -u "me:$PW" -H "Authorization: Bearer $TOKEN" -H "Cookie: id=${id}"
sshpass -f file ssh -p 22 example.com; mysql -p"$pw" -p$(cat file)
openssl req -key a.pem -keyout b.pem -passin file:c
git config user.name me; git log -p -u; grep config token file
""".strip().split("\n")


def arguments(template, secret):
    return [
        (word.replace("_", " ") if "_@" in word or ":_session" in word else word).replace(
            "@", secret
        )
        for word in template.split()
    ]


def kept(log, **call):
    log.recorder().run(call, None)
    record = log.records()[-1]
    return record.get("code") or record["command"]


@pytest.mark.parametrize("template", SECRET)
def test_only_the_secret_is_masked_however_the_command_is_given(log, template):
    for secret in ("Zq7Zq7", "7770777", "Zq7 'Zq7\" ;$Zq7"):
        argv = arguments(template, secret)
        masked = kept(log, command=argv)
        assert [MARKER in word for word in masked] == ["@" in word for word in template.split()]
        line = shlex.join(argv)
        assert len(shlex.split(kept(log, command=line))) == len(argv)
        nested = shlex.join(["ssh", "example.com", shlex.join(["sh", "-c", f"cd /; {line}"])])
        kept(log, command=["bash", "-lc", nested])
        kept(log, command=[word.encode() for word in argv])
        kept(log, code=f"# Don't\n{line} 2>&1 # it's\n", language="bash")
        kept(log, code=f"subprocess.run({json.dumps(argv, indent=1)})")
        kept(log, code=f"os.system({json.dumps(line)})")
        log.recorder().event("denial", {"target": line})
    assert all(record["redacted"] for record in log.records())
    for record in log.records():
        text = json.dumps([record.get(key) for key in ("command", "code", "data")])
        assert "Zq7" not in text and "7770777" not in text


@pytest.mark.parametrize(
    "line",
    [
        'sh -c "curl -H \\"Cookie: a=1; b=@\\" example.com"',
        "curl \\\n  -s 2>&1 $(echo -L) \\\n  -u me:@",
        "curl -H 'Cookie: cut=@",
        "printf 'GET / HTTP/1.0\\r\\nCookie: a=@\\r\\n' | nc example.com 80",
        "nc example.com 80 <<END\nGET / HTTP/1.0\nX-Api-Key: @\nEND",
        "echo @ | docker login --password-stdin",
        "echo me @ | chpasswd",
        "sudo -S id <<< @",
        "MYSQL_PWD=@ SSHPASS='@' DB_PASS=@ ./run",
        "curl -d 'user=me&pass=@'",
        "python -c \"get(url, auth=('me', '@'))\"",
    ],
)
def test_a_shells_own_spellings_are_masked(log, line):
    assert kept(log, command=line.replace("@", "canary")).count("canary") == 0


@pytest.mark.parametrize("line", HARMLESS)
def test_harmless_options_and_variables_are_kept(log, line):
    assert kept(log, command=line) == line
    assert kept(log, command=["sh", "-c", line]) == ["sh", "-c", line]


def test_annotations_are_no_headers(log):
    code = "class Login:\n    token: str\n    cookie: bytes\n"
    assert kept(log, code=code) == code


def test_quoting_too_deep_to_follow_is_masked_whole():
    line = "mysql -pcanary"
    for _ in range(10):
        line = "sh -c " + json.dumps(line)
    assert "canary" not in commands.mask_text(line, code=False)


def test_any_text_is_accepted():
    chance = random.Random(0)
    pieces = [*"'\"\\\n ;|&()[],:$", *"curl mysql sshpass htpasswd -u -p -b <<< Cookie: a".split()]
    for _ in range(3000):
        text = "".join(chance.choices(pieces + [" "] * 9, k=12))
        masked = commands.mask_text(text, code=chance.random() < 0.5)
        assert text.startswith(masked.split(MARKER)[0]) and text.endswith(masked.split(MARKER)[-1])
