#!/bin/bash
# All of tests/ arrives in $TESTS, and this runs in the workdir. Exit 0 is reward 1 and exit 1 is
# reward 0. Any other status says that the grader itself broke.

status=0

expect() {
  local log=$1 count=$2 expected=$3 actual
  actual=$(timeout 10 bash busiest.sh "$log" "$count")
  if [ "$actual" != "$expected" ]; then
    printf 'busiest.sh %s %s\nexpected:\n%s\ngot:\n%s\n\n' "$log" "$count" "$expected" "$actual"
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
