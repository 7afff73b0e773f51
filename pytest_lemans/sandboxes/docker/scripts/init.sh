# Process 1: reaps orphans, and exits with status $2 after $1 seconds.
# Under Docker's own init this would be an ordinary process, and `kill -9 -1` would end the container.
trap '' HUP INT QUIT TERM USR1 USR2 PIPE
exec 3<> <(:)
SECONDS=0
# Some versions of bash reap only between reads.
while ((SECONDS <= $1)); do read -rt 0.1 -u 3; done
exit "$2"
