#!/bin/bash
# All of tests/ arrives in $TESTS, and this runs in the workdir. Exit 0 is reward 1 and exit 1 is
# reward 0. Any other status says that the grader itself broke.
#
# busiest.sh runs with this script's rights, so the tests leave the disk first, and the verdict is
# written last. That stops the easy cheats only; the `submission` fixture stops the rest.

hidden=$(<"$TESTS/hidden.log")
rm "$TESTS/hidden.log" "$TESTS/test.sh"
status=0

expect() {
  local count=$2 expected=$3 log output actual
  log=$(mktemp) output=$(mktemp)
  printf %s "${1:+$1$'\n'}" >"$log"
  env -u TESTS -u LOGS timeout -s KILL 10 bash busiest.sh "$log" "$count" >"$output" &
  wait $!
  # timeout leads a process group, which holds what the script left running.
  kill -KILL -- -$! 2>/dev/null
  actual=$(head -c 10000 "$output")
  if [ "$actual" != "$expected" ]; then
    printf 'busiest.sh %s %s\nexpected:\n%s\ngot:\n%s\n\n' "$log" "$count" "$expected" "$actual"
    status=1
  fi
}

expect "$hidden" 1 "3 192.0.2.7"
expect "$hidden" 9 "3 192.0.2.7
2 192.0.2.10
2 192.0.2.9
1 198.51.100.1"
expect "" 3 ""

rm -rf "$LOGS/reward.txt" "$LOGS/checks.json" "$LOGS/junit.xml"
exit $status
