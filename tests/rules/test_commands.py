"""What `allow_commands` and `deny_patterns` let through, and what they say when they don't."""

import subprocess
import sys

import pytest

from ringfence import Policy
from ringfence.rules import judge_command

WRAPPERS = (
    "env sudo nice nohup timeout xargs find setsid stdbuf bash sh flock watch taskset".split()
)
LISTED = Policy(allow_commands=["ls", "cat", "grep", *WRAPPERS])
WITH_RM = LISTED.merge(allow_commands=["rm"])
NO_RM = Policy(deny_patterns=[r"^rm\b"])

PLACES = r"""
rm x
ls | rm
ls |& rm
ls && ls || rm; ls
rm &
! rm
(ls; (rm))
{ ls; rm; } >f
if rm; then ls; fi
if ls; then ls; elif ls; then ls; else rm; fi
while ls; do rm; done <f
for x in $(rm); do ls; done
for ((i=$(rm); i<3; i++)); do ls; done
case $(rm) in a) ls;; esac
case x in a|b) ls;; *) rm;; esac
f() { rm; }
function f { rm; }
ls $(rm)
ls "a $(rm) b"
ls `rm`
ls `ls \`rm\``
cat <(rm)
ls > >(rm)
ls >$(rm)
cat <<<$(rm)
cat <<E⏎$(rm)⏎E
cat <<E⏎  $(rm)⏎E
cat <<E⏎a `rm` '$x'⏎E
cat <<-E⏎⇥${x:-$(rm)} $((i + 1))⏎⇥E
cat <<'E' | rm⏎x⏎E
cat <<'E' >f && rm⏎x⏎E
cat <<E⏎x⏎E⏎rm
x=$(rm)
x=$(rm) ls
x=1 rm
x=(a $(rm))
x[$(rm)]=1
export x=$(rm)
echo $((1 + $(rm)))
(( $(rm) ))
echo ${x:-$(rm)}
echo ${x:-`rm`}
echo ${x#$(rm)}
echo "${x:-'$(rm)'}"
[ -n "$(rm)" ]
[ a || rm ]
[[ -n $(rm) ]]
x='a[$(rm)]'; echo $((x))
let 'a[$(rm)]'
test -v 'a[$(rm)]'
declare -a x='($(rm))'
>f rm
env >f rm
ls | env 2>&1 rm
env -i -u X A=1 B="$x" rm
sudo -u root -- rm
nice -n 5 nohup setsid -w stdbuf -oL rm
timeout -s KILL --kill-after=1 5 rm
taskset -c 0 rm
flock f -c rm
watch -n 1 'ls; rm'
xargs -0 -n1 rm
xargs -I{} rm {}
find . -name '*.o' -exec ls {} + -execdir rm {} \;
command -p rm
builtin command rm
exec -a ls rm
time -p rm
bash -c rm
bash -o pipefail -ec 'ls | rm'
sh -c "bash -c 'eval rm'"
eval 'ls;' rm
trap rm EXIT
alias ls='rm -i'
r''m
"r"m
\rm
r\m
$'\x72m'
$'\162\u006d'
/bin/rm
""".replace("⇥", "\t")

ORDINARY = r"""
ls -l *.py ~ {a,b} "$HOME" $x ${y:-z} 2>/dev/null
cd src && export A=1 B="$A" C=$(ls); set -euo pipefail; unset A
echo rm 'rm $(rm)' "\$(rm)" # rm
printf '%s\n' "$x" | grep -E "^(a|b)$" >>out 2>&1
[ -f x ] && [ "$a" = "b c" ] || [ ! -d "$x" -a $# -gt 1 ] || [ "$a" == b ] || true
[[ $x == *.py && $y =~ ^[0-9]+(a|b)$ ]]
ls \⏎  -l &&⏎  ls
while IFS= read -r -p "$prompt" line; do echo "${line%.*}" "${#line}" "${a[@]}"; done <f
i=0; ((i++)); i=$((i * 2 + 1)); echo $? $$ "$@" {1..3}
cat >f <<'E'⏎$(rm) `rm`⏎rm⏎E
cat <<E⏎rm \$(rm) $HOME ${x} $(ls) 5$⏎E
ls "$(cat <<'E'⏎it (is) text⏎E⏎)"
a() { b; }; b() { local x=1; ls; }; a
command -v rm; type rm; bash --version; bash script.sh "$x"; env; trap - EXIT
find "$dir" -name "$name" -type f -exec grep -l "$x" {} +
echo "$PATH" ${PATH} é "a⏎b" "$(<f)" "" " " "$a $b" "$(ls) $(ls)"
case "$1" in -h|--help) echo h;; *.txt) ls;; "") :;; esac
exec 3>f 4<&-; echo x >&3
x=; y=""; a=(1 "b c"); a+=(d); ls --color=auto a=b
"""

UNKNOWABLE = r"""
$x
"$x" a
l${x}s
$(echo ls)
`echo ls`
/bin/l?
l*
[l]s
{ls,-l}
~/ls
$"ls"
$'ls\0x'
env $x
env A=$x ls
timeout $t ls
env -S 'ls -l'
xargs env
xargs -I{} {}
xargs -I% sh -c 'ls %'
find . -exec {} \;
find . $x
find . "$x" ls {} \;
eval "$x"
eval ls *
bash -c "ls $x"
bash $x ls
ls | bash
bash /dev/stdin
bash <(ls)
trap "$x" EXIT
alias ls=env
echo ${x@P}
PS4='$(ls)'
env BASH_ENV=f bash -c ls
hash -p /bin/cat ls
mapfile -C ls x
"""

MISREAD = r"""
ls 'a
ls $(
ls; fi
r\⏎m
ls⏎\rm
ls `ls` `rm`
time { rm; }
coproc rm
[[{|rm =~ a ]]
ls $'\\'; rm; ls '\'
cat <<E⏎ E⏎ls '⏎E⏎rm⏎'
cat <<E⏎E\⏎⏎rm⏎E
ls \ #; rm
ls "$\⏎(rm)"
sh -c '((rm))'
sh -c '[[ a || rm ]]'
"""


def lines(table):
    return [line.replace("⏎", "\n") for line in table.strip().split("\n")]


@pytest.mark.parametrize("line", lines(PLACES))
def test_a_command_is_judged_wherever_it_stands(line):
    assert judge_command(line, WITH_RM) is None
    denial = judge_command(line, LISTED)
    assert (denial.kind, denial.allow) == ("command", ("allow_commands", "rm"))
    assert "deny_patterns" in judge_command(line, NO_RM).fix


@pytest.mark.parametrize("line", lines(ORDINARY))
def test_ordinary_lines_pass(line):
    assert judge_command(line, LISTED) is None


@pytest.mark.parametrize("line", lines(UNKNOWABLE) + lines(MISREAD) + ["ls\0"])
def test_what_cannot_be_known_is_refused_under_either_rule(line):
    assert judge_command(line, Policy()) is None
    assert judge_command(line, LISTED).fix
    assert judge_command(line, NO_RM).fix


def test_argv_is_taken_literally_and_has_no_builtins():
    assert judge_command(["ls", "$(rm)", "; rm"], LISTED) is None
    assert judge_command(["env", "bash", "-c", "ls; rm"], LISTED).target == "rm"
    assert judge_command("echo", LISTED) is None
    assert judge_command(["echo"], LISTED).target == "echo"


def test_a_wrapper_must_be_listed_unless_it_is_a_builtin():
    policy = Policy(allow_commands=["ls"])
    assert judge_command("time command exec ls", policy) is None
    assert judge_command("env ls", policy).target == "env"


def test_source_must_be_listed():
    assert judge_command(". f; source f", Policy(allow_commands=["source"])) is None
    assert judge_command(". f", LISTED).allow == ("allow_commands", "source")


@pytest.mark.parametrize("name", ["./ls", "bin/ls", "/tmp/ls", "/usr/bin/../../tmp/ls"])
def test_a_name_stands_only_for_the_system_s_program(name):
    assert judge_command("/usr/bin/ls; /bin/ls", LISTED) is None
    assert judge_command(name, LISTED).target == name


def test_a_folder_stands_for_all_beneath_it(tmp_path):
    policy = Policy(allow_commands=[tmp_path, "/usr/bin"])
    assert judge_command(f"{tmp_path}/a/b; env", policy) is None
    assert judge_command(f"{tmp_path}x/a", policy)
    assert judge_command(f"{tmp_path}/../a", policy)
    assert judge_command("no-such-program", policy)


@pytest.mark.parametrize(
    "line",
    "PATH=. ls|PATH+=:.|export PATH=.|export 'PATH=.'|env PATH=. ls|unset PATH|read PATH|printf -v PATH .|for PATH in .; do ls; done|declare -n p=PATH|: ${PATH:=.}|((PATH=1))|export $x|time PATH=. ls".split(
        "|"
    ),
)
def test_path_cannot_be_changed_under_a_list(line):
    assert judge_command(line, NO_RM) is None
    assert "PATH" in judge_command(line, LISTED).fix


def test_functions_last_only_from_lines_that_pass():
    functions = set()
    assert judge_command("f() { ls; }; (g() { ls; })", LISTED, functions=functions) is None
    assert judge_command("h() { ls; }; rm", LISTED, functions=functions)
    assert functions == {"f"}
    assert judge_command("f", LISTED, functions=functions) is None
    assert judge_command("f", LISTED)


@pytest.mark.parametrize(
    "line",
    [
        "rm; rm() { :; }",
        "false && rm() { :; }; rm",
        "(rm() { :; }); rm",
        "rm() { :; } & rm",
        "rm() { :; }; command rm",
        "rm() { :; }; bash -c rm",
        "rm() { :; }; unset -f rm; rm",
        "f() { rm; }; f; rm() { :; }",
    ],
)
def test_a_function_does_not_cover_for_the_program_of_its_name(line):
    assert judge_command("rm() { :; }; rm", LISTED) is None
    assert "rm" in judge_command(line, LISTED).target


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        (r"rm -rf /$", "r''m   \"-rf\" '/' 2>f"),
        (r"> /etc/", "echo x >/e''tc/passwd"),
        (r">/etc/", "{ ls; } > '/etc'/passwd"),
        (r"curl .*\| cat", "c''url x|c\\at"),
        (r"secret", "cat <<E\nsecret\nE"),
        (r"^git push", ["/usr/bin/env", "/usr/bin/git", "push"]),
    ],
)
def test_patterns_see_through_quoting_and_spacing(pattern, line):
    assert judge_command(line, NO_RM.replace(deny_patterns=["other"])) is None
    assert pattern in judge_command(line, Policy(deny_patterns=[pattern])).fix


def test_size_and_depth_are_bounded():
    assert judge_command(" && ".join(["ls"] * 2000), LISTED) is None
    assert judge_command("ls " + "$(ls " * 16 + ")" * 16, LISTED) is None
    assert "256 KiB" in judge_command("ls " + "a" * 2**18, LISTED).fix
    for line in ("ls " + "$(ls " * 5000 + ")" * 5000, "eval " * 5000, "env " * 5000):
        denial = judge_command(line, LISTED)
        assert "too deeply" in denial.fix or "too long to judge" in denial.fix  # on a busy host
        assert len(denial.target) < 300


def test_a_line_that_stalls_the_parser_is_refused(monkeypatch):
    monkeypatch.setattr("ringfence.rules.refusal._CPU_TIME", 0.05)
    assert "too long" in judge_command(")" * 2**18, LISTED).fix


def test_characters_of_several_bytes_are_read_whole():
    assert judge_command("ls " + "é€😀 " * 500, LISTED) is None


def test_the_parser_is_loaded_only_for_a_line_under_a_rule():
    code = "import sys, ringfence.rules as r; from ringfence import Policy; r.judge_command('ls', Policy()); print('tree_sitter' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"
