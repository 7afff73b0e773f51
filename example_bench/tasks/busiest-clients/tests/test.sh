#!/bin/bash
# All of tests/ arrives in $TESTS, and this runs in the workdir. Exit 0 is reward 1 and exit 1 is
# reward 0. Any other status says that the grader itself broke.
#
# Run directly, busiest.sh could read these tests and write its own reward. lemans-run confines it.

# A sandbox that cannot confine anything is not the agent's failure.
"$TESTS/lemans-run" true </dev/null || exit 3
status=0

expect() {
  local log=$1 count=$2 expected=$3 actual
  # The confined command cannot see $TESTS, so the log reaches it as input.
  actual=$("$TESTS/lemans-run" --timeout 10 bash -c 'cat >"$TMPDIR/log"; bash busiest.sh "$TMPDIR/log" "$1"' - "$count" <"$log")
  if [ "$actual" != "$expected" ]; then
    printf 'busiest.sh %s %s\nexpected:\n%s\ngot:\n%.10000s\n\n' "$log" "$count" "$expected" "$actual"
    status=1
  fi
}

expect "$TESTS/hidden.log" 1 "3 192.0.2.7"
expect "$TESTS/hidden.log" 9 "3 192.0.2.7
2 192.0.2.10
2 192.0.2.9
1 198.51.100.1"
expect /dev/null 3 ""

exit $status
