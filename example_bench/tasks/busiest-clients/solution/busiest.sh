#!/bin/bash
sed -nE 's/^([^ ]+) .* [1-3][0-9]{2} [^ ]+$/\1/p' "$1" |
  LC_ALL=C sort | uniq -c | LC_ALL=C sort -k1,1nr -k2,2 | head -n "$2" | sed 's/^ *//'
