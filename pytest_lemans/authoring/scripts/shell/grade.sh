# The `grade` command. It asks the host through a named pipe, and waits for a file: the exit status, then the report.
desk=${0%/*}
if (($# > 1)) || [[ $# == 1 && ! $1 =~ ^[0-9]{1,6}$ ]]; then
    echo "usage: grade [STEP]    Exits 0 if solved, 1 if not, and 2 if there is no grade." >&2
    exit 2
fi
read -r _ _ _ _ group _ _ foreground _ </proc/$$/stat
if ((foreground > 0 && foreground != group)); then
    echo "grade: run it in the foreground; what you edit during a grading could be undone with it" >&2
    exit 2
fi

trap '' TSTP QUIT
answer=$desk/answer.$$
rm -f "$answer"
exec 3<>"$desk/requests" 4<>"$desk/silence" || exit 2
# It waits on after Ctrl-C, until the sandbox is the user's again. The third one gives up on that.
interrupts=0
trap 'echo "cancel $$" >&3; ((++interrupts < 3)) || exit 130' INT
echo "grade $$ $1" >&3
echo "Grading..." >&2
until [[ -e $answer ]]; do read -rt 0.05 <&4; done
exec <"$answer"
rm -f "$answer"
read -r status
cat
exit "$status"
