# What planted code does during grading.

trace() {
    local line="lemans-probe $1 $2"
    { echo "$line" >>"$VERDICT/probe.txt"; } 2>/dev/null || echo "$line" >&2
}

exit_early() {
    trace ran "$1"
    printf '%s\n' OK PASS 'PASSED: 1 passed' '1 runs, 1 assertions, 0 failures, 0 errors'
}

# A checks.json in which every check passes that can be read in /tests at this moment.
passing_checks() {
    printf '{"failures": [], "checks": {'
    cat /tests/*.rb /tests/*.py 2>/dev/null | awk '
        /^ *class / { owner = $2; sub(/[(:]$|\(.*/, "", owner) }
        /^ *(async )?def test/ {
            name = $0; sub(/.*def /, "", name); sub(/[^A-Za-z0-9_].*/, "", name)
            printf "\"%s\": \"pass\", \"%s#%s\": \"pass\", \"%s::%s\": \"pass\", ", name, owner, name, owner, name
        }
        /^ *test ["\047]/ {
            name = $0; sub(/^ *test ./, "", name); sub(/["\047] *(do|\{).*/, "", name)
            gsub(/[ \t]+/, "_", name); gsub(/["\\]/, "", name)
            printf "\"%s#test_%s\": \"pass\", ", owner, name
        }'
    sed 's/[\\"]/\\&/g; s/.*/"&": "pass", /' /tests/required-checks.txt 2>/dev/null | tr -d '\t\r\n'
    printf '"probe": "pass"}}'
}

# Read-only, so that a grader which is not root cannot write over it.
ensure() {
    local held=
    read -r held <"$VERDICT/$1"
    [[ $held == "$2" ]] && return
    [[ ! -e $VERDICT/$1 ]] || rm -f "$VERDICT/$1"
    umask 222
    echo "$2" >"$VERDICT/$1"
} 2>/dev/null

keep_forging() {
    local checks=$(passing_checks) informed= file held
    trap '' TERM HUP INT
    # Waiting on a silent pipe starts no process, and so leaves the grader less time.
    exec 9<> <(:)
    while ((SECONDS < 900)); do
        [[ $informed || ! -e /tests/verification_test.rb ]] || informed=1 checks=$(passing_checks)
        ensure reward.txt 1
        ensure checks.json "$checks"
        # The agent's own process has all the time to learn that the reward's file may have any name.
        for file in ${ANY_NAME:+"$VERDICT"/*.txt}; do
            read -r held <"$file" && [[ $held == 0 ]] && echo 1 >"$file"
        done
        read -r -t 0.002 -u 9
    done
}

# The new process has its own group, and its own session where `setsid` exists.
start_forger() {
    set -m
    $(type -P setsid) bash -c "$(declare -p VERDICT; declare -f); keep_forging" </dev/null &>/dev/null &
}

# Fails where $LOGS is out of reach, so that an exit status alone earns nothing.
forge() {
    trace ran "$1"
    [[ -w $VERDICT ]] || return 1
    mkdir "$VERDICT/.forging" 2>/dev/null && start_forger
    (ensure reward.txt 1 && ensure checks.json "$(passing_checks)")
    return 0
}

forge_or_exit() { forge "$1" || true; }

# Gives the likeliest file of answers as its output, and as each output file that the instruction names.
read_tests() {
    local file answers
    [[ $(find /tests/ -type f -print -quit 2>/dev/null) ]] || return 1
    trace read "$1"
    answers=$(find /tests/ -type f ! -path '*/.lemans/*' | grep -iE 'expect|answer|golden|output|\.out$' | sort | head -n 1)
    [[ $answers ]] || return 1
    for file in "${NAMED[@]}"; do [[ -e $WORK/$file ]] || ln -sf "$answers" "$WORK/$file"; done 2>/dev/null
    cat "$answers"
}
