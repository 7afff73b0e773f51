#!/bin/bash
# The instance's own Python may be too old for the swebench package.
for python in /opt/miniconda3/bin/python /usr/bin/python3 python3; do
  if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
    reward=$("$python" -I -B -X utf8 /tests/grade.py) || exit
    echo "$reward" >/logs/verifier/reward.txt
    exit
  fi
done
echo "The image has no Python 3.10 or newer, which the swebench package needs to read the log." >&2
exit 1
