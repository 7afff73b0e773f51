# Process 1: reaps orphans, and exits with status $2 after $1 seconds. Signal 40 + N adds 2^N seconds.
# Under Docker's own init this would be an ordinary process, and `kill -9 -1` would end the container.
trap '' HUP INT QUIT TERM USR1 USR2 PIPE
exec 3<> <(:)
wait $! 2>/dev/null
SECONDS=0 lifetime=$1
for power in {0..15}; do trap "lifetime=\$((lifetime + $((1 << power))))" $((40 + power)); done
# Some versions of bash reap only between reads.
while ((SECONDS <= lifetime)); do read -rt 0.1 -u 3; done
exit "$2"
