# Says this shell's variables, and those of a terminal after a login. $functions defines say_variables.
eval "$functions"
say_variables before
export HISTFILE=/dev/null LEMANS_SAY="$functions say_variables after >&29"
# In a process group of their own, so that what they leave running ends with them.
# A login shell passes on no descriptor from 3 to 19.
set -m
"$BASH" +m -lic 'exec "$BASH" +m -ic "$LEMANS_SAY"' 29>&1 </dev/null &>/dev/null &
wait $!
kill -9 -- -$! 2>/dev/null
